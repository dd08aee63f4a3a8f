"""The golden reference: plain float64 loops that read like the equations, on stock Numba.

`lstm`, `gru` and `rnn` have the cells' equations, and `affine` the matrix products. `time_loops`
runs one direction of one layer, and `network` a stack of layers. `functions` has the public API.

Only the arithmetic of one step is compiled, and Python runs the loop over time. That keeps each
compile to a fraction of a second, so that nothing needs a cache on disk.
"""
