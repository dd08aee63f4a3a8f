"""The golden reference: plain float64 loops that read like the equations."""

if __name__ != "metalrnn.refimpl":  # a second name would poison Numba's on-disk cache
    raise ImportError("import metalrnn.refimpl, not refimpl")
