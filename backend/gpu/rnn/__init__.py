"""Recurrent layers on a GPU. docs/shaders.md describes the kernels, and how they are chosen."""
