"""The `terrazzo` command."""

from terrazzo.cli._main import main

__all__ = ["main"]
