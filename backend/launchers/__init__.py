"""Launchers: the ways to compile and run a Metal source. `base` has their protocol."""
