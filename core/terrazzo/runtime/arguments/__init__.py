"""What can be passed to a kernel, and how each thing becomes a part of a key and a few numbers."""
