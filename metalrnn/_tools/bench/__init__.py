"""Measurements against other libraries, for `metalrnn bench` and the asv suite alike.

`plan` is the table of shapes, libraries and ratios. `suites` carries it out: every library runs in
a process of its own (`workers`), where one of the `with_*` modules turns a case into a call,
which `runner` times.
"""
