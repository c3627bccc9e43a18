"""NVIDIA kernels as objects for C, which hold the cubin and launch it through the CUDA driver."""

from __future__ import annotations

from pathlib import Path

from terrazzo.codegen.llvm import host, quoted
from terrazzo.errors import TargetError
from terrazzo.plugin.export import Binary, CLauncher, Exporter

from terrazzo_nvidia.chips import WARP_SIZE
from terrazzo_nvidia.launcher import SHARED_BY_DEFAULT, CUDALauncher, launch_attributes

SCRATCH_POINTERS = len(CUDALauncher.hidden_pointers)
_NOTES = (
    "Puts the kernel on `stream`, a CUstream or a cudaStream_t, in the calling thread's current context, and "
    "does not wait for it. Pointers are the device's. A status above 0 is a CUresult. "
    "Link with -lcuda -pthread."
)


class CUDAExporter(Exporter):
    """ABI 1 is the kernel's parameters and then two scratch pointers, with what `launcher.py` reads."""

    def c_launcher(self, binary: Binary) -> CLauncher:
        target, outputs, metadata = binary
        if metadata.get("global_scratch_size") or any(metadata.get("tensordesc_meta") or ()):
            raise TargetError(
                f"{metadata['name']} cannot be called from C: on sm{target.arch} its tensor descriptors need "
                "memory that only a launch from Python provides; use pointers, or put it in a bundle"
            )
        attributes = launch_attributes(metadata, target)
        count, shared = len(metadata["parameters"]) + SCRATCH_POINTERS, metadata["shared"]
        block = f"[3 x i32] [i32 {metadata['num_warps'] * WARP_SIZE}, i32 1, i32 1]"
        rest = f"i32 {shared}, ptr null, ptr @attributes, i32 {len(attributes)}"
        asks_for_shared = shared + metadata["static_shared"] > SHARED_BY_DEFAULT
        text = f"""
            %Addresses = type [{count} x ptr]
            {Path(__file__).with_name("export.ll").read_text()}
            @cubin = {_constant(outputs["cubin"])}
            @symbol = {_constant(metadata["symbol"])}
            @attributes = {_constant(b"".join(map(bytes, attributes)))}
            @shape = internal constant %Config {{[3 x i32] zeroinitializer, {block}, {rest}}}
            @asks_for_shared = internal constant i1 {int(asks_for_shared)}
            @parameters = internal constant i64 {count}
        """
        context = "struct CUstream_st *stream"
        return CLauncher(
            text, host.host_machine(), context, "ptr", {}, _NOTES, "struct CUstream_st;", SCRATCH_POINTERS
        )


def _constant(content: str | bytes) -> str:
    data = (content.encode() if isinstance(content, str) else content) + b"\0"
    return f"internal constant [{len(data)} x i8] c{quoted(data)}, align 64"
