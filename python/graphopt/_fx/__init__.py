"""The bridge between FX graphs and graphopt's.

In: `recording` takes a functional graph a node at a time, and `importing` a whole program. Out:
`emitter` adds nodes, for rules and for the whole graphs of `building`. `declared`, `functionalized`
and `in_place` are for custom ops, and `memory` tells what is shared and written.
"""
