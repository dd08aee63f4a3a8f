"""Scripts that use metalrnn. The tests and tools import them too."""
