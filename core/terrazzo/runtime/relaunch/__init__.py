"""Launching a kernel that is compiled already, which holds a call to what it was compiled for."""
