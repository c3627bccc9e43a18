"""Tile IR to per-thread LLVM IR, for any GPU whose threads run in warps. See docs/gpu-codegen.md."""

from terrazzo.codegen.simt.hardware import Fragment, Hardware, MatrixInstruction
from terrazzo.codegen.simt.layout import Layout, SharedLayout
from terrazzo.codegen.simt.writer import ThreadWriter

__all__ = ["Fragment", "Hardware", "Layout", "MatrixInstruction", "SharedLayout", "ThreadWriter"]
