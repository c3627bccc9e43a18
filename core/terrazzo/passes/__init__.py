"""Target-neutral analyses and rewrites. A pass is a function from a `Function` to a `Function`."""

from terrazzo.passes.rewrite import Copier, Pass, Rule, copy_function, rewrite

__all__ = ["Copier", "Pass", "Rule", "copy_function", "rewrite"]
