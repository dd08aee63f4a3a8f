"""The golden reference: plain float64 loops that read like the equations."""
