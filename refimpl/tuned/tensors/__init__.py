"""The kernels behind `mr.Tensor`, and the LSTM's gates alone."""
