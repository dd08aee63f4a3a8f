"""Each cell's equations on vectors, one file a cell."""
