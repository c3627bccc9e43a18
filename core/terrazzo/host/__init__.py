"""The operating system and the Python process: cores, memory, locks and workers."""
