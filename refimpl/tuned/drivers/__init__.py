"""Numba loops that take a layer through time by calling the vector routines."""
