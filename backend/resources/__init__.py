"""What a process shares and keeps: caches, locks and the memory pool."""
