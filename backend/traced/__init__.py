"""Cells that a front end has traced: from a graph that knows no framework to both passes' code.

graph.py has the graph, gradients.py differentiates it, schedule.py cuts each pass into phases, and
cell.py joins those into a `TracedCell`. metal.py writes its shader, and program.py plans a call.
"""
