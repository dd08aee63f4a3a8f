"""The tuned CPU kernels. Private."""
