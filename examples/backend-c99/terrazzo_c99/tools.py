"""The C compiler, and the knob that chooses it."""

from __future__ import annotations

from collections.abc import Iterator

from terrazzo import knobs
from terrazzo.plugin.tools import Candidate, Tool, on_path

# The core's maths counts on each product being rounded, so none may be fused with a sum.
_FLAGS = ["-std=c99", "-pedantic-errors", "-O2", "-ffp-contract=off", "-fPIC", "-shared"]


class c99_knobs(knobs.base_knobs):
    """The C back end."""

    cc_path = knobs.env_opt_str(
        "TERRAZZO_C99_CC", affects_code=True, doc="The compiler. No other is then tried."
    )


class CCompiler(Tool):
    name = "cc"
    remedy = "install gcc or clang, or set TERRAZZO_C99_CC to the path of one"

    def requested(self) -> Candidate | None:
        return Candidate(path, "TERRAZZO_C99_CC") if (path := knobs.c99.cc_path) else None

    def candidates(self) -> Iterator[Candidate]:
        for name in ("cc", "gcc", "clang"):
            yield from on_path(name)

    def build(self, source: str) -> bytes:
        """A shared library. The command is the same for every kernel, and no shell reads it."""
        return self.run(
            [*_FLAGS, "kernel.c", "-o", "kernel.so"], {"kernel.c": source.encode()}, "kernel.so"
        ).product
