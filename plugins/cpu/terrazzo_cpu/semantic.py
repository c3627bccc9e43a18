"""The language's rules, where they differ on a CPU."""

from terrazzo.frontend import Semantic


class CPUSemantic(Semantic):
    has_clock = True
