"""CPU kernels in bundles, and as objects for C, which hold the kernel and the thread pool."""

from __future__ import annotations

from pathlib import Path

from terrazzo.codegen.llvm import machine
from terrazzo.errors import TargetError
from terrazzo.host.systems import TITLES
from terrazzo.plugin import DebugSites, Metadata
from terrazzo.plugin.export import Binary, CLauncher, Exporter

from terrazzo_cpu.chips import Chip, chip_named
from terrazzo_cpu.pool.abi import (
    MOST_HELPERS,
    NO_MEMORY,
    OTHER_PROCESSOR,
    POLL,
    TOO_FEW_THREADS,
    TOO_MANY_PROGRAMS,
    WAIT,
)

#: For all functions but the kernel's: they must run on any processor, to say that this is the wrong one.
_ANY_PROCESSOR = '"target-cpu"="generic" "target-features"=""'

_NOTES = (
    "Runs the grid on `threads` threads, or on every core that the process may use if that is 0, and returns "
    "when it is done. Any thread may call it. Link with -pthread -lm."
)


class CPUExporter(Exporter):
    """ABI 1 is the function that `emit/kernel.py` describes, with the metadata that `launcher.py` reads.

    From ABI 2 on, the code may be for another system than Linux, and the metadata names which.
    """

    abi = 2

    def for_bundle(self, binary: Binary) -> Binary:
        _refuse_checked(binary.metadata)
        return binary._replace(outputs={"obj": binary.outputs["obj"]})

    def c_launcher(self, binary: Binary) -> CLauncher:
        from terrazzo_cpu.pool.from_c import launcher_text

        chip, metadata = chip_named(binary.target.arch), binary.metadata
        _refuse_checked(metadata)
        if chip.system != "linux":
            raise TargetError(
                f"objects for C are made only for Linux, and {chip.name} here means {TITLES[chip.system]}; "
                "put the kernel in a bundle"
            )
        if "llir" not in binary.outputs:
            raise TargetError(f"{metadata['name']} has only its binary; unset TERRAZZO_STORE_BINARY_ONLY")
        texts = launcher_text(metadata, chip, _ANY_PROCESSOR), str(binary.outputs["llir"])
        text = machine.join(texts, chip.for_llvm, private=[metadata["symbol"], POLL, WAIT])
        messages = _messages(metadata, chip)
        return CLauncher(
            text, chip.for_llvm, "int32_t threads", "i32", messages, _NOTES, attributes=_ANY_PROCESSOR
        )


def _refuse_checked(metadata: Metadata) -> None:
    if metadata.get("checked"):
        variables = " and ".join(f"TERRAZZO_{name.upper()}" for name in metadata["checks"])
        raise TargetError(
            f"{metadata['name']} is compiled in checked mode, which cannot be shipped; unset {variables}"
        )


def _messages(metadata: Metadata, chip: Chip) -> dict[int, str]:
    messages = {
        TOO_MANY_PROGRAMS: "the grid has 2^62 programs or more",
        TOO_FEW_THREADS: f"a cooperative launch needs a thread for each program, and has {MOST_HELPERS}",
        NO_MEMORY: "there is not enough memory for the threads' scratch",
        OTHER_PROCESSOR: f"the kernel is compiled for {chip.name}, which this processor cannot run",
    }
    for status in range(1, len(metadata.get("assertions", ())) + 1):
        message, span = DebugSites(metadata).assertion(status)
        place = f" at {Path(span.file).name}:{span.line}" if span else ""
        messages[status] = f"device assertion failed{place}: {message}".removesuffix(": ")
    return messages
