"""NVIDIA kernels as objects for C, which hold the cubin and launch it through the CUDA driver."""

from __future__ import annotations

from terrazzo.codegen.llvm import host
from terrazzo.errors import TargetError
from terrazzo.host.systems import system
from terrazzo.plugin.export import Binary, CLauncher, Exporter

from terrazzo_nvidia.tools import Ptxas

_NOTES = (
    "Puts the kernel on `stream`, a CUstream or a cudaStream_t, in the calling thread's current context, and "
    "does not wait for it. Pointers are the device's. A status above 0 is a CUresult. "
    "Link with -lcuda -pthread."
)


class CUDAExporter(Exporter):
    """ABI 1 is the kernel's parameters and then two scratch pointers, with what `launcher.py` reads."""

    def for_bundle(self, binary: Binary) -> Binary:
        if "cubin" not in binary.outputs:
            raise TargetError(f"{binary.metadata['name']} has no cubin without ptxas: {Ptxas().advice}")
        return binary

    def c_launcher(self, binary: Binary) -> CLauncher:
        target, _, metadata = binary
        if metadata.get("global_scratch_size") or any(metadata.get("tensordesc_meta") or ()):
            raise TargetError(
                f"{metadata['name']} cannot be called from C: on sm{target.arch} its tensor descriptors need "
                "memory that only a launch from Python provides; use pointers, or put it in a bundle"
            )
        machine = system.pick("export to C", linux=host.host_machine())
        from terrazzo_nvidia.export_code import launcher_text

        context, declaration = "struct CUstream_st *stream", "struct CUstream_st;"
        return CLauncher(
            launcher_text(binary),
            machine,
            context,
            "ptr",
            {},
            _NOTES,
            declaration,
        )
