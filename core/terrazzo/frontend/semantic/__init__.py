"""The meaning of each builtin and operator: its checks, promotion and broadcasting, and the ops it builds."""

from terrazzo.frontend.semantic.collective import CollectiveRules
from terrazzo.frontend.semantic.matmul import MatmulRules
from terrazzo.frontend.semantic.windows import WindowRules


class Semantic(WindowRules, CollectiveRules, MatmulRules):
    """One compilation's rules. A back end overrides the methods whose rule differs on its target.

    Methods take tensors and plain Python values, never constexprs. They report a user's mistake with a
    TypeError or ValueError, to which the front end adds the kernel's line.
    """
