"""FX graphs as graphopt's, a node at a time, for traced rules and for Inductor's pass."""
