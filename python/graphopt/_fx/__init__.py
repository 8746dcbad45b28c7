"""The bridge between FX graphs and graphopt's.

In: `recording` takes a functional graph a node at a time, and `importing` a whole program. Out:
`emitter` adds nodes, for Inductor's pass and for the whole graphs of `building`.
"""
