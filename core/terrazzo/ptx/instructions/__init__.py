"""The meanings of instructions, by the chapters of the PTX manual."""
