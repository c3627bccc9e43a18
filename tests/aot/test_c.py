"""C programs that call CPU kernels. Those for NVIDIA are with that plugin's tests."""

import platform
import subprocess

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import aot
from terrazzo.errors import TargetError
from terrazzo.tools.tensor_descriptor import TensorDescriptor
from terrazzo_cpu.chips import CHIPS, runs_here

pytestmark = pytest.mark.needs("elf toolchain")

PRELUDE = r"""
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#define ALIGNED __attribute__((aligned(16)))
"""


@pytest.fixture
def program(tmp_path, write):
    """`program(text, name=kernel, ...)` builds it with those kernels, and returns a function that runs it."""

    def program(text, compiler=("gcc", "-std=c99"), **kernels):
        for name, kernel in kernels.items():
            aot.export_c(kernel, tmp_path / f"{name}.h")
        write("main.c", PRELUDE + "".join(f'#include "{name}.h"\n' for name in kernels) + text)
        strict = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"]
        objects = [f"{name}.o" for name in kernels]
        command = [*compiler, *strict, "main.c", *objects, "-pthread", "-lm", "-o", "main"]
        subprocess.run(command, cwd=tmp_path, check=True)
        return lambda input=b"": subprocess.check_output([tmp_path / "main"], input=input, env={}, timeout=60)

    return program


@terrazzo.jit
def product(a, b, out, depth, N: tl.constexpr):
    """One 32 x 32 block of a product for each program, in a batch along axis 2."""
    rows = tl.program_id(2) * N + tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    columns, k = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :], tl.arange(0, 16)
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, depth, 16):
        total += tl.dot(
            tl.load(a + rows * depth + start + k[None, :]), tl.load(b + (start + k[:, None]) * N + columns)
        )
    tl.store(out + rows * N + columns, total)


def test_programs_that_wait_for_later_ones(program):
    @terrazzo.jit
    def meet(arrived):
        tl.atomic_add(arrived, 1)
        tl.atomic_poll(arrived, tl.num_programs(0))

    main = "int main(void) { static ALIGNED int32_t n; return meet_launch(2, 40, 1, 1, &n) || n != 40; }"
    program(main + "\n", meet=meet.warmup(np.int32, grid=(1,)))()


def test_a_shared_library_may_be_closed(tmp_path, write, python):
    """The pool's workers are still running its code by then."""
    aot.export_c(product.warmup(np.float32, np.float32, np.float32, 16, 64, grid=(1,)), tmp_path / "matmul.h")
    subprocess.run(["gcc", "-shared", "matmul.o", "-pthread", "-lm", "-o", "k.so"], cwd=tmp_path, check=True)
    main = """
        import ctypes, _ctypes, time, numpy as np
        a, b, out = np.ones((3, 64, 64), np.float32)
        for _ in range(20):
            library = ctypes.CDLL("./k.so")
            assert not library.matmul_launch(4, 2, 2, 1, a.ctypes, b.ctypes, out.ctypes, 16)
            _ctypes.dlclose(library._handle)
            time.sleep(0.002)
        assert (out == 16).all() and "k.so" in open("/proc/self/maps").read()
    """
    python(write("main.py", main))


def test_a_product_on_any_number_of_threads_and_after_a_fork(program):
    kernel = product.warmup(np.float32, np.float32, np.float32, 48, 96, grid=(1,))
    assert kernel.metadata.scratch > 0
    run = program(
        """
        static ALIGNED float a[2 * 96 * 48], b[48 * 96], out[5][2 * 96 * 96];
        static void *on_three_threads(void *into) { matmul_launch(3, 3, 3, 2, a, b, into, 48); return NULL; }
        int main(void) {
          pthread_t other;
          if (!fread(a, sizeof a, 1, stdin) || !fread(b, sizeof b, 1, stdin)) return 1;
          pthread_create(&other, NULL, on_three_threads, out[0]);
          for (int threads = 0; threads < 3; threads++)
            if (matmul_launch(threads, 3, 3, 2, a, b, out[1 + threads], 48)) return 2;
          pthread_join(other, NULL);
          if (fork()) { int status; wait(&status); return status != 0; }
          on_three_threads(out[4]);
          return !fwrite(out, sizeof out, 1, stdout);
        }""",
        matmul=kernel,
    )
    a, b = (
        np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32) for shape in [(192, 48), (48, 96)]
    )
    results = np.frombuffer(run(a.tobytes() + b.tobytes()), np.float32).reshape(5, 192, 96)
    np.testing.assert_array_equal(results, np.broadcast_to(a @ b, results.shape))


@terrazzo.jit(debug=True)
def report(x, n):
    value = tl.load(x + tl.program_id(0))
    tl.device_assert(value < n, 'too "large" %s')
    tl.device_print("value", value)


def test_printing_assertions_and_misfits(program):
    run = program(
        r"""
        #define SHOW(call) printf("%s\n", report_error(call))
        int main(void) {
          ALIGNED int32_t x[] = {5, 20};
          printf("first\n");
          SHOW(report_launch(1, 2, 1, 1, x, 16));
          SHOW(report_launch(1, 1, 1, 1, x + 1, 32));
          SHOW(report_launch(1, 1, 1, 1, x, -17));
          SHOW(report_launch(1, 1, -1, 0, x, 16));
          SHOW(report_launch(1, 1, 1, 0, x, 16));
          SHOW(report_launch(1, 1 << 30, 1 << 30, 1 << 30, x, 16));
          SHOW(12345);
        }""",
        report=report.warmup(np.int32, 16, grid=(1,)),
    )
    line = report.fn.__code__.co_firstlineno + 3
    assert run().decode().splitlines() == [
        "first",
        "pid (0, 0, 0) idx () value: 5",
        f'device assertion failed at test_c.py:{line}: too "large" %s',
        "x must be aligned to 16 bytes",
        "n must be a multiple of 16",
        "an extent of the grid is negative",
        "success",
        "the grid has 2^62 programs or more",
        "an unknown status",
    ]


@terrazzo.jit
def exp(out, int, char: tl.int8, pair, new: tl.float64, half: tl.float16, big: tl.uint64, NOTE: tl.constexpr):
    values = int, char, pair[0], pair[1], new, half, big, tl.load(pair[2])
    for k in tl.static_range(8):
        tl.store(out + k, values[k].to(tl.float64))


@pytest.mark.parametrize("compiler", [("gcc", "-std=c99"), ("g++", "-std=c++11")], ids=["c", "c++"])
def test_every_kind_of_argument_and_names_that_c_reserves(program, compiler):
    pair = -3, 0.5, np.zeros(1, np.float16)
    kernel = exp.warmup(np.float64, True, -2, pair, 0.1, 1.5, 2**63 + 1, "*/ /* ??/", grid=(1,))
    run = program(
        """
        int main(void) {
          ALIGNED double out[8];
          ALIGNED const uint16_t two = 0x4000;
          if (exp_launch(0, 1, 1, 1, out, true, -2, -3, 0.5f, &two, 0.1, 0x3E00, 1ULL << 63)) return 1;
          return !fwrite(out, sizeof out, 1, stdout);
        }""",
        compiler,
        exp=kernel,
    )
    assert np.frombuffer(run()).tolist() == [1, -2, -3, 0.5, 0.1, 1.5, 2**63, 2]


@terrazzo.jit(debug=True)
def meet(arrived, fails):
    tl.device_assert(tl.program_id(0) != fails, "stays away")
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < tl.num_programs(0):
        pass


def test_kernels_share_one_pool_and_programs_can_meet(program):
    kernel = meet.warmup(np.int32, 2, grid=(1,), launch_cooperative_grid=True)
    run = program(
        r"""
        int main(void) {
          ALIGNED int32_t arrived[12] = {0};
          int threads = 0;
          if (one_launch(3, 3, 1, 1, arrived, -1) || two_launch(3, 3, 1, 1, arrived + 4, -1)) return 1;
          for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) threads++;
          printf("%d %d %d\n", arrived[0], arrived[4], threads - 2);
          puts(one_error(one_launch(2, 8193, 1, 1, arrived, -1)));
          puts(two_error(two_launch(3, 3, 1, 1, arrived + 8, 2)));
        }""",
        one=kernel,
        two=kernel,
    )
    counts, too_few, failed = run().decode().splitlines()
    assert counts == "3 3 3" and "a thread for each program" in too_few and failed.endswith("stays away")


@terrazzo.jit
def square(x, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compares levels of x86-64")
def test_a_processor_that_is_too_old_gets_a_status(program):
    # The newest comes first, so that its copy of the pool is the one that all use.
    chips = {
        f"k{number}": chip for number, chip in enumerate(reversed(CHIPS.values())) if chip.machine == "x86_64"
    }
    arguments = np.int8, np.int32
    kernels = {name: square.warmup(*arguments, grid=(1,), arch=chip.name) for name, chip in chips.items()}
    calls = "".join(f"puts({name}_error({name}_launch(1, 1, 1, 1, x, out)));" for name in chips)
    run = program(f"ALIGNED int8_t x[256]; ALIGNED int32_t out[256]; int main(void) {{ {calls} }}", **kernels)
    refusal = "the kernel is compiled for {}, which this processor cannot run"
    expected = ["success" if runs_here(chip) else refusal.format(chip.name) for chip in chips.values()]
    assert run().decode().splitlines() == expected


def test_an_object_for_arm(tmp_path):
    aot.export_c(report.warmup(np.int32, 16, grid=(1,), arch="neoverse-v2"), tmp_path / "report")
    assert (tmp_path / "report.o").read_bytes()[18] == 183  # EM_AARCH64


@terrazzo.jit
def clear(tile):
    tile.store([0], tl.zeros((4,), tl.float32))


def test_what_has_no_c_form_is_refused(tmp_path):
    kernel = clear.warmup(TensorDescriptor.from_tensor(np.zeros(16, np.float32), [4]), grid=(1,))
    with pytest.raises(TargetError, match="'tile' is a tensor descriptor"):
        aot.export_c(kernel, tmp_path / "clear.h")
    with pytest.raises(ValueError, match="must start with a letter"):
        aot.export_c(kernel, tmp_path / "2d.h")
