"""The asv suite. See docs/performance.md."""
