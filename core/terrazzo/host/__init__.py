"""The operating system and the Python process: cores, memory, locks, workers and the environment."""
