"""CPU kernels in bundles, and as objects for C, which hold the kernel and the thread pool."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from terrazzo.codegen.llvm import machine, quoted
from terrazzo.errors import Span, TargetError
from terrazzo.plugin import Metadata
from terrazzo.plugin.export import Binary, CLauncher, Exporter

from terrazzo_cpu.chips import Chip, chip_named
from terrazzo_cpu.pool import HOOKS, NO_MEMORY, TOO_FEW_THREADS, TOO_MANY_PROGRAMS, kernel_fields, pool_text

#: For each machine, a function that gives the running processor's features, and the bit of each.
_FEATURES = {
    # The C compiler's own library has these, for `__builtin_cpu_supports`.
    "x86_64": (
        """
        @__cpu_model = external global [4 x i32]
        @__cpu_features2 = external global i32
        declare void @__cpu_indicator_init()
        define internal i64 @terrazzo.features() {
          call void @__cpu_indicator_init()
          %first = load i32, ptr getelementptr (i32, ptr @__cpu_model, i64 3)
          %second = load i32, ptr @__cpu_features2
          %low = zext i32 %first to i64
          %wide = zext i32 %second to i64
          %high = shl i64 %wide, 32
          %bits = or i64 %low, %high
          ret i64 %bits
        }""",
        {"popcnt": 2, "sse4.2": 8, "avx2": 10, "fma": 14, "bmi": 16, "bmi2": 17}
        | {"avx512f": 15, "avx512vl": 20, "avx512bw": 21, "avx512dq": 22, "avx512cd": 23}
        | {"avx512vnni": 34, "avx512bf16": 36},
    ),
    "aarch64": (
        """
        declare i64 @getauxval(i64)
        define internal i64 @terrazzo.features() {
          %hwcap = call i64 @getauxval(i64 16)
          %hwcap2 = call i64 @getauxval(i64 26)
          %low = and i64 %hwcap, u0xFFFFFFFF
          %high = shl i64 %hwcap2, 32
          %bits = or i64 %low, %high
          ret i64 %bits
        }""",
        {"lse": 8, "dotprod": 20, "sve2": 33},
    ),
}

#: The status that `export.ll` adds to those of the pool.
_OTHER_PROCESSOR = -100

_NOTES = (
    "Runs the grid on `threads` threads, or on every core that the process may use if that is 0, and returns "
    "when it is done. Any thread may call it. Link with -pthread -lm."
)


class CPUExporter(Exporter):
    """ABI 1 is the function that `emit/kernel.py` describes, with the metadata that `pool.py` reads."""

    def for_bundle(self, binary: Binary) -> Binary:
        _refuse_checked(binary.metadata)
        return binary._replace(outputs={"obj": binary.outputs["obj"]})

    def c_launcher(self, binary: Binary) -> CLauncher:
        chip, metadata = chip_named(binary.target.arch), binary.metadata
        _refuse_checked(metadata)
        if "llir" not in binary.outputs:
            raise TargetError(f"{metadata['name']} has only its binary; unset TERRAZZO_STORE_BINARY_ONLY")
        # All but the kernel must run on any processor, to say that this is the wrong one.
        baseline = machine.Machine(chip.for_llvm.triple, "")
        runtime = pool_text("export.ll")
        prefix = f"terrazzo_pool_{hashlib.sha256(runtime.encode()).hexdigest()[:12]}_"
        kernel = _pinned(str(binary.outputs["llir"]), chip, prefix)
        launcher = _described(metadata, chip, _shared(runtime, prefix))
        text = machine.join([launcher, kernel], baseline, private=[metadata["symbol"]])
        return CLauncher(text, baseline, "int32_t threads", "i32", _messages(metadata, chip), _NOTES)


def _refuse_checked(metadata: Metadata) -> None:
    if metadata.get("checked"):
        raise TargetError(
            f"{metadata['name']} is compiled in checked mode, which cannot be shipped; unset TERRAZZO_CHECK"
        )


def _pinned(kernel: str, chip: Chip, prefix: str) -> str:
    """The kernel with its chip written on its function, and with what a loader would have set."""
    attributes = f'"target-cpu"="{chip.for_llvm.cpu}" "target-features"="{chip.for_llvm.features}"'
    kernel, count = re.subn(r"^(define i32 .*) \{$", rf"\1 {attributes} {{", kernel, flags=re.M)
    assert count, "the kernel's definition was not found"
    for variable, function in HOOKS.items():
        connected = rf"declare i32 @{prefix}{function}()\n\1 internal global ptr @{prefix}{function}"
        kernel, count = re.subn(rf'^(@"?{variable}"? =) weak global ptr null', connected, kernel, flags=re.M)
        assert count or not re.search(rf'^@"?{variable}"? =', kernel, re.M), f"{variable} was left unset"
    return kernel


def _shared(runtime: str, prefix: str) -> str:
    """With weak symbols, all of a program's kernels use one pool. The prefix keeps other releases' apart."""
    runtime = re.sub(r"^define (?!internal)", "define weak ", runtime, flags=re.M)
    runtime = re.sub(r"^(@\w+ =) global", r"\1 weak global", runtime, flags=re.M)
    return runtime.replace("@terrazzo_pool_", f"@{prefix}")


def _described(metadata: Metadata, chip: Chip, runtime: str) -> str:
    """The runtime, with all that it must know of this kernel."""
    symbol = quoted(metadata["symbol"])
    fields = ", ".join(f"i64 {word}" for word in kernel_fields(metadata))
    features, bits = _FEATURES[chip.machine]
    needs = sum(1 << bits[name] for name in (chip.features & bits.keys()) | chip.extensions)
    return f"""
        %Arguments = type [{len(metadata["parameters"])} x i64]
        {runtime}
        {features}
        declare i32 @{symbol}(ptr, ptr, ptr, i32, i32, i32)
        @terrazzo.kernel = internal global %Kernel {{ptr @{symbol}, {fields}, ptr null}}
        @terrazzo.prints = internal constant i1 {int(metadata["prints"])}
        @terrazzo.needs = internal constant i64 {needs}
    """


def _messages(metadata: Metadata, chip: Chip) -> dict[int, str]:
    messages = {
        TOO_MANY_PROGRAMS: "the grid has 2^62 programs or more",
        TOO_FEW_THREADS: "a cooperative launch needs a thread for each program",
        NO_MEMORY: "there is not enough memory for the threads' scratch",
        _OTHER_PROCESSOR: f"the kernel is compiled for {chip.name}, which this processor cannot run",
    }
    for status, (message, fields) in enumerate(metadata["assertions"], start=1):
        span = Span._from_json(fields)
        place = f" at {Path(span.file).name}:{span.line}" if span else ""
        messages[status] = f"device assertion failed{place}: {message}".removesuffix(": ")
    return messages
