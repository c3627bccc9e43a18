"""What a plugin implements so that its kernels can be shipped: in bundles, and as objects for C."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.errors import TargetError

if TYPE_CHECKING:
    from terrazzo.codegen.llvm.machine import Machine
    from terrazzo.plugin.interfaces import Metadata, Target

__all__ = ["Binary", "CLauncher", "Exporter"]


class Binary(NamedTuple):
    """A compiled kernel: the outputs of its kept stages, the one to load last, and what they recorded."""

    target: Target
    outputs: Mapping[str, str | bytes]
    metadata: Metadata


class CLauncher(NamedTuple):
    """Code for the host that launches one kernel, with no Python. The core puts a typed function before it.

    `llir` is LLVM IR for `machine`. The pointer that `@terrazzo.launch` is given leads to the arguments, each
    at the start of its own 8 bytes, and then to `spare_words` of zeros. No extent of the grid is zero.

        define internal i32 @terrazzo.launch(CONTEXT, i32 %x, i32 %y, i32 %z, ptr %arguments)
        define internal ptr @terrazzo.explain(i32 %status)  ; a C string, or null

    The status is 0 for success. Those from -1000 down are the core's.
    """

    llir: str
    machine: Machine
    #: The first parameter of the C function as the header declares it, such as "int32_t threads".
    context: str
    #: Its type in LLVM.
    context_type: str
    #: What statuses mean. `@terrazzo.explain` is asked about the others.
    messages: Mapping[int, str]
    #: Sentences for the header: what the context is, when the call returns, and what to link with.
    notes: str
    #: C that the header needs before the function.
    declarations: str = ""
    spare_words: int = 0
    #: LLVM's attributes for the core's functions, such as a "target-cpu" older than `machine`'s.
    attributes: str = ""


class Exporter:
    """This base stores kernels as they are, and has no C form for them."""

    #: The version of all that the driver assumes of a binary and its metadata. Bundles record it.
    abi = 1

    def for_bundle(self, binary: Binary) -> Binary:
        """What to store: all that the driver and the simulator read. May raise `TargetError` to refuse."""
        return binary

    def upgrade(self, binary: Binary, abi: int) -> Binary:
        """Make a kernel that was stored under an earlier `abi` fit today's driver."""
        return binary

    def c_launcher(self, binary: Binary) -> CLauncher:
        raise TargetError(f"kernels for {binary.target.arch} cannot be called from C; put them in a bundle")
