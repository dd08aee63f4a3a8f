"""`Scan`: a cell in ordinary torch, as fused kernels. docs/architecture.md has the route."""
