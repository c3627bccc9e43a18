"""Helpers for the host side of a kernel."""

from terrazzo.tools import tensor_descriptor

__all__ = ["tensor_descriptor"]
