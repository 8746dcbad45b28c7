"""graphopt's rules as a pass of Inductor's."""

from graphopt.inductor._post_grad import PostGradPass

__all__ = ["PostGradPass"]
