"""Maths for every target, as rules for `passes.decompose` that need no run-time library.

What they leave to the back end, on f32 and f64 only: `+ - * /`, `neg`, `abs`, `fma`, `sqrt`, the roundings
to whole numbers, `minimum`, `maximum`, comparisons and `patch`. Join tables with `passes.chain_rules`.
"""

from terrazzo.codegen.math.conversions import CONVERSION_RULES, conversion_rules
from terrazzo.codegen.math.functions import MATH_RULES, exponential_rules
from terrazzo.codegen.math.narrow import NARROW_FLOAT_RULES
from terrazzo.codegen.math.soft_fma import SOFT_FMA_RULES

__all__ = [
    "CONVERSION_RULES",
    "MATH_RULES",
    "NARROW_FLOAT_RULES",
    "SOFT_FMA_RULES",
    "conversion_rules",
    "exponential_rules",
]
