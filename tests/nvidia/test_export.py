"""Kernels that are shipped: a C program and a bundle must tell the driver what a launch from Python does."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import aot
from terrazzo.errors import TargetError
from terrazzo.tools.tensor_descriptor import TensorDescriptor

#: The stand-in, with the driver's functions for libraries, which only C programs use.
DRIVER = """
#include "stand_in.c"

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *options, void **values,
                           unsigned count, CUlibraryOption *more, void **more_values, unsigned more_count) {
  INITIALIZED;
  REQUIRE(!count && !more_count && !memcmp(code, "\\177ELF", 4), INVALID_IMAGE);
  if (load_status) return load_status;
  loads++;
  GIVE(library, (CUlibrary)code);
}
CUresult cuLibraryUnload(CUlibrary library) { return CUDA_SUCCESS; }
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
  strncpy(symbol, name, sizeof symbol - 1);
  GIVE(kernel, (CUkernel)library);
}
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
  static CUmodule modules[2];
  IN_CONTEXT;
  CUmodule *module = &modules[current->device];
  if (!*module) cuModuleLoadData(module, kernel), loads--;
  GIVE(function, (CUfunction)*module);
}
"""

MAIN = r"""
#include <cuda.h>
#include <stdio.h>
#include "flip.h"

extern int loads, load_status;
extern char symbol[];
extern void (*on_launch)(const CUlaunchConfig *config, void **parameters, int device);

static void show(const CUlaunchConfig *c, void **p, int device) {
  printf("device %d, grid %u %u %u, block %u %u %u, shared %u, stream %p, attributes", device, c->gridDimX,
         c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes, c->hStream);
  for (unsigned k = 0; k < c->numAttrs; k++) printf(" %d=%d", c->attrs[k].id, c->attrs[k].value.cooperative);
  printf(", %p %d %g %llu %llu\n", *(void **)p[0], *(int *)p[1], *(float *)p[2], *(CUdeviceptr *)p[3],
         *(CUdeviceptr *)p[4]);
}

static int launch(size_t x) { return flip_launch((CUstream)0x70, 2, 3, 4, (float *)x, -32, 0.5f); }

int main(void) {
  CUcontext context;
  on_launch = show;
  cuInit(0);
  load_status = CUDA_ERROR_NO_BINARY_FOR_GPU;
  printf("%d\n", launch(0x100));
  load_status = 0;
  printf("%d %s\n", launch(0x100), flip_error(CUDA_ERROR_INVALID_CONTEXT));
  for (int device = 0; device < 2; device++) {
    cuDevicePrimaryCtxRetain(&context, device);
    cuCtxSetCurrent(context);
    if (launch(0x100)) return 1;
  }
  printf("%s, %d load of %s\n", flip_error(launch(0x104)), loads, symbol);
}
"""


@terrazzo.jit
def flip(x, stride, factor, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(x + i * stride, tl.gather(tl.load(x + i), SIZE - 1 - i, 0) * factor)


@pytest.fixture
def run_in_c(cuda_headers, write, tmp_path):
    """Export a kernel, link it with a program and the stand-in, and return the lines that they print."""

    def run(kernel, main):
        aot.export_c(kernel, tmp_path / f"{kernel.name}.h")
        includes = [f"-I{cuda_headers[0]}", f"-I{Path(__file__).parent}"]
        inputs = write("main.c", main), f"{kernel.name}.o"
        for command in (
            ["-shared", "-fPIC", write("driver.c", DRIVER), "-o", "libcuda.so"],
            ["-Wall", "-Werror", *inputs, "-L.", "-lcuda", "-pthread", "-o", "main"],
        ):
            subprocess.run(["gcc", *includes, *command], cwd=tmp_path, check=True)
        return subprocess.check_output([tmp_path / "main"], env={"LD_LIBRARY_PATH": tmp_path}, text=True)

    return run


def test_a_c_program_links_and_launches(compile_for, run_in_c):
    options = {"num_warps": 32, "launch_cooperative_grid": True, "launch_pdl": True}
    kernel = compile_for("sm90", flip, np.float32, 32, 1.0, 16384, **options)
    assert kernel.metadata.shared > 48 * 1024
    lines = run_in_c(kernel, MAIN)
    launch = f"grid 2 3 4, block 1024 1 1, shared {kernel.metadata.shared}, stream 0x70, attributes 2=1 6=1"
    assert lines.splitlines() == [
        "209",
        "201 it was refused",
        *[f"device {device}, {launch}, 0x100 -32 0.5 0 0" for device in (0, 1)],
        "x must be aligned to 16 bytes, 1 load of flip",
    ]


@terrazzo.jit
def copy(x, out, n):
    source, target = (
        tl.make_tensor_descriptor(x, [n, 64], [64, 1], [64, 64]),
        tl.make_tensor_descriptor(out, [64, n], [n, 1], [64, 64]),
    )
    target.store([0, 0], source.load([0, 0]))


def test_a_kernel_that_needs_global_scratch_has_no_c_form(compile_for, tmp_path):
    kernel = compile_for("sm90", copy, np.float16, np.float16, 64)
    assert kernel.metadata.global_scratch_size
    with pytest.raises(TargetError, match="cannot be called from C"):
        aot.export_c(kernel, tmp_path / "copy.h")


SHOW_MAPS = r"""
#include <cuda.h>
#include <stdio.h>
#include "copy.h"

extern void (*on_launch)(const CUlaunchConfig *config, void **parameters, int device);

static void show(const CUlaunchConfig *c, void **p, int device) {
  for (int k = 3; k < 5; k++) {
    const unsigned long long *map = p[k];
    printf("%llx %llu %llu %llu\n", map[0], map[4], map[7], map[8]);
  }
  printf("%d %llu %llu\n", *(int *)p[2], *(CUdeviceptr *)p[5], *(CUdeviceptr *)p[6]);
}

int main(void) {
  CUcontext context;
  on_launch = show;
  cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
  return copy_launch(0, 1, 1, 1, (void *)0x100, (void *)0x200, 96) ||
         copy_launch(0, 1, 1, 1, (void *)0x100, (void *)0x200, -16);
}
"""


def test_c_and_a_bundle_derive_tensor_maps(compile_for, run_in_c, tmp_path, request):
    kernel = compile_for("sm90", copy, np.float16, np.float16, 64, schedule="tma")
    expected = [
        "100 64 96 128",
        "200 96 64 192",
        "96 0 0",
        "100 64 1 128",
        f"200 1 64 {2**40 - 32}",
        "-16 0 0",
    ]
    assert run_in_c(kernel, SHOW_MAPS).splitlines() == expected
    aot.save(tmp_path / "copy.tzb", [kernel])
    cuda = request.getfixturevalue("cuda")
    cuda.widths = [8, 8, 4, 128, 128]
    aot.load(tmp_path / "copy.tzb")["copy"][(1,)](OnDevice("float16"), OnDevice("float16"), 96)
    assert [np.frombuffer(x, np.uint64)[8] for x in cuda.launches[0].parameters[3:]] == [128, 192]


class OnDevice:
    def __init__(self, dtype="float32"):
        self.dtype, self.device = dtype, "cuda:0"

    def data_ptr(self):
        return 0x100


@pytest.mark.parametrize(
    ("capability", "image", "threads"),
    [(90, b"\x7fELF", 256), (89, b"\x7fELF", 64), (120, b"//", None), (75, None, 0)],
)
def test_a_bundle_gives_each_device_the_best_that_it_runs(
    capability, image, threads, compile_for, tmp_path, monkeypatch, request
):
    warps = {"sm80": 1, "sm90": 8, "sm86": 2}
    kernels = [compile_for(arch, flip, np.float32, 2, 1.0, 64, num_warps=n) for arch, n in warps.items()]
    aot.save(tmp_path / "flip.tzb", kernels)
    monkeypatch.setenv("TERRAZZO_PTXAS_PATH", str(tmp_path / "absent"))
    cuda = request.getfixturevalue("cuda")
    cuda["capabilities"], cuda.widths = capability, [8, 4]
    launch = aot.load(tmp_path / "flip.tzb")["flip"][(5,)]
    if image is None:
        with pytest.raises(TargetError, match="for another target, sm80, sm90, sm86"):
            launch(OnDevice(), 3, 1.0)
        return
    launch(OnDevice(), 3, 1.0, stream=7)
    (seen,) = cuda.launches
    assert cuda.text("image").startswith(image) and threads in (None, seen.block[0])
    assert (seen.grid, seen.stream) == ((5, 1, 1), 7)
    assert [int.from_bytes(each, "little") for each in seen.parameters] == [0x100, 3]


@pytest.mark.parametrize(
    "sample", sorted(Path(__file__).parents[1].glob("aot/samples/*.tzb")), ids=lambda path: path.stem
)
def test_the_driver_still_launches_stored_samples(sample, cuda):
    bundle, cuda.widths = aot.load(sample), [8, 1, 8]
    bundle["arguments"][(1,)](OnDevice("float64"), True, 1, (2**41, 0.25), -3, 1.5, -2.5, 0.1)
    assert [int.from_bytes(each, "little") for each in cuda.launches[0].parameters] == [0x100, 1, 2**41]
    bundle["square"][(2,)](TensorDescriptor(OnDevice("float16"), [64, 32], [32, 1], [32, 32]))
    assert cuda.launches[1].grid == (2, 1, 1) and cuda.text("symbol") == b"square"
