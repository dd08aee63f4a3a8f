"""A character language model, for `metalrnn demo`."""
