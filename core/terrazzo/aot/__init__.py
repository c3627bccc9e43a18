"""Shipping compiled kernels: bundles that launch with no source or compiler, and objects for C programs."""

from terrazzo.aot._bundle import Bundle, load, save
from terrazzo.aot._c import export_c
from terrazzo.aot._file import BundleError

__all__ = ["Bundle", "BundleError", "export_c", "load", "save"]
