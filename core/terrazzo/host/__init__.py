"""The operating system and the Python process: cores, memory, locks and workers.

Only `systems` knows which operating system this is.
"""
