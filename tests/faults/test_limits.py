"""The limits in docs/limits.md. Each is tried in a process whose memory and processor time are capped."""

import textwrap

import pytest

pytestmark = pytest.mark.needs("limits")

CAPPED = """
import linecache, resource, textwrap
from terrazzo import CompilationError, OutOfResources

still_works()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (700 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

def kernel(body):
    text = "def kernel(x, n):\\n" + textwrap.indent(body, "    ") + "\\n"
    linecache.cache["<limits>"] = len(text), None, text.splitlines(keepends=True), "<limits>"
    exec(compile(text, "<limits>", "exec"), globals(), scope := {})
    return terrazzo.jit(scope["kernel"])

def result(body, n=2, grid=(1,), **options):
    kernel(body)[grid](x := np.ones(1 << 20, np.int32), n, **options)
    return x[0]

def refused(error, words, *args, **options):
    with pytest.raises(error, match=words):
        result(*args, **options)
"""


@pytest.fixture
def capped(script):
    return lambda code, **variables: script(
        CAPPED + textwrap.dedent(code) + "still_works()", **{"TERRAZZO_NUM_THREADS": 1} | variables
    )


def test_tiles_scratch_memory_and_grids(capped):
    capped(
        r"""
        whole = "i = tl.arange(0, 1 << 20)\n"
        assert result(whole + "tl.store(x + (1 << 20) - 1 - i, tl.cumsum(tl.load(x + i), 0))") == 1 << 20
        for body in ["tl.arange(0, 1048577)", whole + "i[:, None] + i[None]", "tl.zeros([1 << 62], tl.int8)"]:
            refused(CompilationError, "exceeds the maximum of 1048576", body)

        def holding(count):
            loads = f"t = [tl.load(x + i, i < n + k) for k in tl.static_range({count})]"
            return whole + loads + "\nfor each in t:\n    tl.store(x + i, each)"

        with terrazzo.knobs.runtime.scope():
            terrazzo.knobs.runtime.num_threads = 512
            refused(MemoryError, "bytes of scratch memory", holding(3))
        refused(OutOfResources, "scratch memory.* limit is 1073741824", holding(262))

        assert result("tl.store(x, 5)", grid=(2**31 - 1, 2**31 - 1, 0)) == 1
        refused(ValueError, "from 0 to 2147483647", "pass", grid=(2**31,))
        refused(ValueError, r"2\^62 programs", "pass", grid=(2**31 - 1,) * 3)
        """
    )


def test_unrolling_nesting_and_recursion(capped):
    capped(
        r"""
        too_long = CompilationError, "over 250000 statements"
        refused(*too_long, "for k in tl.static_range(10**12):\n    tl.store(x, k)")
        refused(*too_long, "t = [n + k for k in tl.static_range(10**12)]")
        refused(*too_long, "for j in tl.static_range(2000):\n  for k in tl.static_range(240_000):\n    pass")
        assert result("for k in tl.static_range(10**12):\n  if k == 7: break\n  tl.store(x, k)") == 6
        assert result("for k in tl.static_range(4096):\n    n += 1\ntl.store(x, n)") == 4098

        def returns(count):
            return "".join(f"if n == {k + 3}:\n    return\n" for k in range(count)) + "tl.store(x, 5)"

        def elifs(count):
            return "el".join(f"if n == {k}:\n    tl.store(x, {k})\n" for k in range(count))

        assert result(returns(100)) == 5 and result(elifs(100), 96) == 96
        assert result("tl.store(x, n" + " + n" * 300 + ")") == 602
        for body in (returns(300), returns(2000), elifs(400), "tl.store(x, n" + " + n" * 1500 + ")"):
            refused(CompilationError, "nest too deeply", body)

        @terrazzo.jit
        def deeper(n, LEFT: tl.constexpr, WAYS: tl.constexpr):
            for _ in tl.static_range(WAYS * (LEFT > 0)):
                n = deeper(n, LEFT - 1, WAYS)
            return n + 1

        assert result("tl.store(x, deeper(n, 47, 1))") == 50
        refused(CompilationError, "more than 48 deep", "deeper(n, 48, 1)")
        terrazzo.frontend.frame.MAX_UNROLLED_SIZE = 5000  # to reach it sooner
        refused(CompilationError, "over 5000 statements", "deeper(n, 40, 2)")
        """
    )


def test_a_gpu_refuses_more_elements_than_a_thread_can_have(capped):
    pytest.importorskip("terrazzo_nvidia"), pytest.importorskip("terrazzo_amd")
    capped(
        r"""
        huge = kernel("i = tl.arange(0, 1 << 20)\ntl.store(x + i, tl.load(x + i) + n)")
        for arch in ("sm80", "gfx942"):
            with pytest.raises(OutOfResources, match="elements of a tile for each thread: .* limit is 2048"):
                huge.warmup(np.int32, 2, grid=(1,), arch=arch)
        """
    )
