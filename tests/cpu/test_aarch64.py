"""The examples' aarch64 objects, run under qemu-user on memory that it shares with this process."""

import mmap
import shutil
import struct
import subprocess

import ml_dtypes
import numpy as np
import pytest
from terrazzo import knobs
from terrazzo.codegen.llvm import machine
from terrazzo_cpu.chips import CHIPS
from terrazzo_cpu.driver import CPUDriver

from .test_products import product

QEMU = shutil.which("qemu-aarch64")
LINKER = next(filter(None, map(shutil.which, ["ld.lld-19", "ld.lld"])), None)
pytestmark = pytest.mark.skipif(not (QEMU and LINKER), reason="needs qemu-user and lld")

#: The shared memory starts with the grid, then holds the arguments, the scratch memory and the arrays.
GUEST_BASE, SIZE, ARGUMENTS, SCRATCH, ARRAYS = 1 << 32, 1 << 23, 64, 1 << 12, 1 << 21

# There is no C library: `syscall` is `mov x8, x6; svc 0; ret`, and standard input is the file to map.
MAIN = f"""
@syscall = constant [3 x i32] [i32 u0xAA0603E8, i32 u0xD4000001, i32 u0xD65F03C0], section ".text", align 4
declare i32 @KERNEL(ptr, ptr, ptr, i32, i32, i32)
define void @_start() {{
entry:
  %grid = call ptr @syscall(i64 {GUEST_BASE}, i64 {SIZE}, i64 3, i64 17, i64 0, i64 0, i64 222)
  %args = getelementptr i8, ptr %grid, i64 {ARGUMENTS}
  %scratch = getelementptr i8, ptr %grid, i64 {SCRATCH}
  %height.at = getelementptr i32, ptr %grid, i64 1
  %width = load i32, ptr %grid
  %height = load i32, ptr %height.at
  %count = mul i32 %width, %height
  br label %program
program:
  %n = phi i32 [0, %entry], [%next, %program]
  %x = urem i32 %n, %width
  %y = udiv i32 %n, %width
  call i32 @KERNEL(ptr %args, ptr %scratch, ptr %grid, i32 %x, i32 %y, i32 0)
  %next = add i32 %n, 1
  %more = icmp ult i32 %next, %count
  br i1 %more, label %program, label %done
done:
  call ptr @syscall(i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 93)
  unreachable
}}
"""


@pytest.fixture(params=[np.float32, np.float16, ml_dtypes.bfloat16])
def normal(request, tmp_path, monkeypatch):
    """Makes arrays in the shared memory, and sends every launch to qemu."""
    file = (tmp_path / "memory").open("w+b")
    file.truncate(SIZE)
    memory = np.frombuffer(mmap.mmap(file.fileno(), SIZE), np.uint8)
    rng, free = np.random.default_rng(0), [ARRAYS]

    def load(driver, binary, metadata, target, device):
        main = machine.object_code(MAIN.replace("KERNEL", metadata["symbol"]), CHIPS[target.arch].for_llvm)
        (tmp_path / "main.o").write_bytes(main)
        (tmp_path / "kernel.o").write_bytes(binary)
        subprocess.run([LINKER, "main.o", "kernel.o", "-o", "program"], cwd=tmp_path, check=True)

        def launch(grid, stream, values):
            struct.pack_into("3i", memory, 0, *grid)
            for position, (type, value) in enumerate(zip(metadata["parameters"], values, strict=True)):
                value += (GUEST_BASE - memory.ctypes.data) * type.startswith("*")
                struct.pack_into("f" if type == "f32" else "q", memory, ARGUMENTS + 8 * position, value)
            subprocess.run([QEMU, tmp_path / "program"], stdin=file, check=True, timeout=120)

        return launch

    def normal(*shape):
        array = np.ndarray(shape, request.param, memory, free[-1])
        free.append(free[-1] + array.nbytes)
        array[...] = rng.standard_normal(shape)
        return array

    monkeypatch.setattr(CPUDriver, "load", load)
    with file, knobs.runtime.scope():
        knobs.runtime.override_arch = "armv8-a"
        yield normal


def test_examples(example, normal):
    def check(ours, reference, result_shape, *inputs, **options):
        actual = ours(*inputs, normal(*result_shape), **options)
        expected = reference(*(array.astype(np.float64) for array in inputs))
        tolerance = 1e-5 + float(ml_dtypes.finfo(actual.dtype).eps)
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)

    add, softmax, norm, matmul, attention = map(
        example, ["vector_add", "softmax", "layer_norm", "matmul", "attention"]
    )
    check(add.add, np.add, [2003], normal(2003), normal(2003))
    check(softmax.softmax, softmax.numpy_softmax, [5, 781], normal(5, 781))
    check(norm.layer_norm, norm.numpy_layer_norm, [5, 203], normal(5, 203), normal(203), normal(203))
    check(matmul.matmul, np.matmul, [70, 45], normal(70, 37), normal(37, 45), tile=(32, 32, 16))
    check(attention.attention, attention.numpy_attention, [2, 53, 24], *normal(3, 2, 53, 24), tile=(32, 16))


@pytest.mark.parametrize("normal", [np.int32], indirect=True)
def test_a_product_of_bytes(normal):
    knobs.runtime.override_arch = "neoverse-v2"
    a, b, c = normal(13, 6).view(np.int8), normal(24, 9).view(np.int8), normal(13, 36)
    a[:], b[:] = (np.random.default_rng(0).integers(-128, 128, x.shape) for x in (a, b))
    assert "sdot" in product[(1,)](a, b, c, 13, 36, 24).asm["asm"]
    np.testing.assert_array_equal(c, a.astype(np.int32) @ b)
