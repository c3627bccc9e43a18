"""From a kernel's Python source to IR. `Semantic` holds the language's rules, and plugins may subclass it."""

from terrazzo.frontend.build import build_function
from terrazzo.frontend.semantic import Semantic

__all__ = ["Semantic", "build_function"]
