"""The "cpu" device: a thin layer over the tuned kernels of `metalrnn.refimpl`."""
