"""Breaks the shaders one line at a time, to show that the fuzzer notices. See docs/fuzzing.md."""
