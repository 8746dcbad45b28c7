"""The exceptions, which the extension raises by name."""


class Error(RuntimeError):
    """What graphopt raises, with the message that the command would print."""


class InvalidError(Error, ValueError):
    """A file, a graph, a rule, an option or an input is wrong."""


class UnsupportedError(Error, NotImplementedError):
    """Something is valid, but graphopt cannot do it."""
