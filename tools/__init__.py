"""Tools for working on metalrnn. They are not installed."""
