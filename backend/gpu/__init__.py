"""The GPU implementation: picks a shader and a grid, and runs on any launcher."""
