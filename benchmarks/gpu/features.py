"""Check each of the GPU's faster paths with the least else, so that the first failure names what is wrong.

Inputs are small integers, so results are exact. On a device the grids fill the chip, and each check is
repeated, to give races a chance.
"""

import re
import sys
from functools import partial
from unittest import mock

import steps  # isort: skip
import microscaled
import products
import terrazzo
import terrazzo.language as tl
import torch
import vector_add
from terrazzo.runtime.replay import LAUNCHES_PER_RECORDING
from terrazzo.tools.tensor_descriptor import TensorDescriptor
from workloads import BF16, FP8, FP16, persistent_matmul, pointer_matmul


def whole(*shape, dtype=FP16):
    return torch.randint(-2, 3, shape).to(dtype)


@terrazzo.jit
def one_product(
    a, b, out, a_row, a_column, b_row, b_column,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TWICE: tl.constexpr,
):  # fmt: skip
    m, n, k = (tl.program_id(0) * M + tl.arange(0, M))[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    left = tl.load(a + m * a_row + k[None, :] * a_column)
    right = tl.load(b + k[:, None] * b_row + n * b_column)
    result = tl.dot(left, right)
    if TWICE:
        result = tl.dot(result.to(left.dtype), right)
    tl.store(out + m * N + n, result)


def product(scale, tile=(64, 64, 64), dtype=FP16, result=torch.float32, flip="", twice=False, **options):
    """With no loop. K is contiguous in the operands that `flip` does not name."""
    (m, n, k), programs = tile, scale**2
    a = whole(k, programs * m, dtype=dtype).T if "a" in flip else whole(programs * m, k, dtype=dtype)
    b = whole(k, n, dtype=dtype) if "b" in flip else whole(n, k, dtype=dtype).T
    out = torch.full((programs * m, n), 99, dtype=result)
    one_product[(programs,)](a, b, out, *a.stride(), *b.stride(), *tile, twice, **options)
    return out, a.double() @ b.double() @ (b.double() if twice else torch.eye(n, dtype=torch.float64))


def looped_product(scale, function, tile, **options):
    """Every dimension is ragged."""
    m, n, k = (count * side - 16 for count, side in zip((scale, scale, 6), tile, strict=True))
    a, b, out = whole(m, k), whole(n, k), torch.full((m, n), 99, dtype=FP16)
    return function(a, b, out, tile, **options), a.double() @ b.double().T


@terrazzo.jit
def chain(q, k, v, out, length):
    """Attention's loop, with whole numbers in place of the softmax's."""
    across = tl.arange(0, 64)[None, :]
    own = (tl.program_id(0) * 128 + tl.arange(0, 128))[:, None] * 64 + across
    query, total = tl.load(q + own), tl.zeros((128, 64), tl.float32)
    for start in range(0, length, 64):
        keys = (start + tl.arange(0, 64))[:, None]
        scores = tl.dot(query, tl.load(k + keys * 64 + across, keys < length).T)
        weights = (scores - tl.max(scores, 1)[:, None]).to(tl.float16)
        total = tl.dot(weights, tl.load(v + keys * 64 + across, keys < length), -total)
    tl.store(out + own, total)


def chained_products(scale, schedule):
    """The last of five trips is ragged."""
    q, (k, v), out = whole(128 * scale**2, 64), whole(2, 5, 64, 64), torch.full((128 * scale**2, 64), 99.0)
    chain[(scale**2,)](q, k, v, out, 300, schedule=schedule)
    k[4, 44:] = v[4, 44:] = 0
    scores = q.double() @ k.double().mT
    terms = (scores - scores.amax(2, keepdim=True)) @ v.double()
    return out, terms[::2].sum(0) - terms[1::2].sum(0)


def scaled_product(scale, kind):
    *formats, group = kind
    (*a, left), (*b, right) = (microscaled.matrix(128 * scale - 8, 512, each, group) for each in formats)
    tensors = (torch.tensor(x.view("u1")).view(torch.uint8 if x.dtype == "u1" else FP8) for x in (*a, *b))
    out = products.scaled_matmul(*tensors, torch.zeros(len(left), len(right)), formats, (128, 128, 128))
    return out, torch.tensor(left @ right.T)


def blocked_scales(scale):
    codes, scales, numbers = microscaled.matrix(256 * scale, 1024, "e2m1", 32)
    operands, out = (
        map(torch.tensor, (codes, microscaled.in_blocks(scales)) * 2),
        torch.zeros(2 * [len(codes)]),
    )
    products.blocked_scales_matmul(*operands, out, "e2m1", (128, 256, 256), num_stages=2)
    return out, torch.tensor(numbers @ numbers.T)


def tiles_in_turn(scale, function, **options):
    """Each program has several tiles, even in a small grid."""
    return looped_product(scale, partial(function, programs=scale**2 // 4), (64, 64, 64), **options)


@terrazzo.jit
def running_totals(x, out):
    """Each block of a row is added to the later ones, so the last program of a row is the longest."""
    block, i = tl.program_id(0), tl.program_id(1) * tl.num_programs(0) * 128 + tl.arange(0, 128)
    total = tl.zeros((128,), tl.int32)
    for earlier in range(block + 1):
        total += tl.load(x + earlier * 128 + i)
    tl.atomic_add(out + block * 128 + i, total)


def uneven_programs(scale, schedule):
    x = whole(scale + 1, scale, 128, dtype=torch.int32)
    running_totals[scale, scale + 1](x, out := torch.zeros_like(x), schedule=schedule)
    return out, x.cumsum(1)


@terrazzo.jit
def move_box(source, target, rows, HOW: tl.constexpr):
    """Each side is a pointer, or a descriptor."""
    first = tl.program_id(0) * 64
    at = (first + tl.arange(0, 64))[:, None] * 64 + tl.arange(0, 64)[None, :]
    if HOW == "make":
        source = tl.make_tensor_descriptor(source, [rows, 64], [64, 1], [64, 64])
    if HOW == "store":
        target.store([first, 0], tl.load(source + at))
    elif HOW == "add":
        target.atomic_add([first, 0], tl.load(source + at))
    else:
        tl.store(target + at, source.load([first, 0]))


def box(scale, how, padding="zero"):
    """The descriptor ends 8 rows before its tensor does."""
    source, target = whole(2, 64 * scale**2, 64)
    rows, expected = len(source) - 8, target.clone()
    expected[:rows] = source[:rows] + target[:rows] * (how == "add")
    if how in ("load", "make"):
        expected[rows:] = torch.nan if padding == "nan" else 0
    left = TensorDescriptor.from_tensor(source[:rows], [64, 64], padding) if how == "load" else source
    right = TensorDescriptor.from_tensor(target[:rows], [64, 64]) if how in ("store", "add") else target
    move_box[(scale**2,)](left, right, rows, how)
    return target, expected


@terrazzo.jit
def move_rows(source, target, rows, HOW: tl.constexpr):
    """One side is a descriptor, and the other a pointer."""
    entries = tl.program_id(0) * 64 + tl.arange(0, 64)
    at = entries[:, None] * 128 + tl.arange(0, 128)[None, :]
    if HOW == "gather":
        tl.store(target + at, source.gather(tl.load(rows + entries), 0))
    else:
        target.scatter(tl.load(source + at), tl.load(rows + entries), 0)


def shuffled_rows(scale, how):
    """Four of the rows lie before the descriptor, and four after it."""
    source, target = whole(2, 64 * scale**2, 128)
    rows, expected = torch.randperm(len(source), dtype=torch.int32) - 4, target.clone()
    inside = (rows >= 0) & (rows < len(rows) - 8)
    if how == "gather":
        expected = source[rows] * inside[:, None]
        move_rows[(scale**2,)](TensorDescriptor.from_tensor(source[:-8], [1, 128]), target, rows, how)
    else:
        expected[rows[inside]] = source[inside]
        move_rows[(scale**2,)](source, TensorDescriptor.from_tensor(target[:-8], [1, 128]), rows, how)
    return target, expected


def routed_product(scale):
    (a, b), out = whole(2, 128 * scale, 368), torch.full((128 * scale, 128 * scale), 99, dtype=FP16)
    taken, put = (torch.randperm(len(a), dtype=torch.int32) for _ in range(2))
    products.routed_matmul(a, b, out, taken, put, SQUARE, scale**2 // 2)
    return out[put], a[taken].double() @ b.double().T


@terrazzo.jit
def centre_row(x, total, WIDTH: tl.constexpr):
    """In place and backwards, so each block overwrites what another has read."""
    i, row = tl.arange(0, WIDTH), x + tl.program_id(0) * WIDTH
    values = tl.load(row + i)
    tl.store(row + WIDTH - 1 - i, values - tl.max(values + i) + tl.sum(values) + tl.atomic_add(total, 0))


def long_rows(scale, width, **options):
    x = whole(scale**2, width, dtype=torch.int32)
    expected = x - (x + torch.arange(width)).amax(1, keepdim=True) + x.sum(1, keepdim=True) + 7
    centre_row[(scale**2,)](x, torch.full((), 7, dtype=torch.int32), width, **options)
    return x, expected.flip(1)


def block_scaled(scale, format, **options):
    """The scales are 1, 2 and 4. The e2m1 code of 0, 1 or 2 is twice that, and 8 is the sign."""
    numbers, exponents = whole(2, 64 * scale - 3, 384), torch.randint(3, (2, 64 * scale - 3, 12))
    nibbles = (2 * numbers.abs() + 8 * (numbers < 0)).to(torch.uint8)
    codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4 if format == "e2m1" else numbers.to(FP8)
    (a, b), (a_scale, b_scale) = (map(torch.clone, x) for x in (codes, (127 + exponents).to(torch.uint8)))
    out = torch.full((len(a), len(b)), 99.0)
    products.scaled_matmul(a, a_scale, b, b_scale, out, (format, format), (64, 64, 128), **options)
    left, right = numbers.double() * 2.0 ** exponents.repeat_interleave(32, 2)
    return out, left @ right.T


def masked_sum(scale):
    """The mask ends within a vector, and before the tensors do."""
    x, y, out = whole(3, 1024 * scale**2, dtype=torch.float32)
    expected = torch.cat([(x + y)[:-5], out[-5:]])
    vector_add.add(x[:-5], y[:-5], out[:-5])
    return out, expected


def native_launches(scale):
    """On a stream of their own, between torch's operations on it."""
    total, one, count = torch.zeros(1024), torch.ones(1024), LAUNCHES_PER_RECORDING + 9
    torch.get_device_module(total.device).synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if total.is_cuda else None), torch._C.DisableTorchFunction():
        for _ in range(count):
            vector_add.add(total, one, total).add_(2)
    torch.get_device_module(total.device).synchronize()
    return total, one * 3 * count


def native_products(scale, function, **options):
    """The last launch is by native code, on tensors that no other has seen."""
    a, b, out = whole(3, 64, 64)
    for _ in range(LAUNCHES_PER_RECORDING + 1 if a.is_cuda else 0):
        function(a, b, out, (64, 64, 64), **options)
    a, b, out = whole(3, 128, 128)
    return function(a, b, out, (64, 64, 64), **options), a.double() @ b.double().T


def graph(scale):
    """Of a kernel that needs scratch memory."""
    a, b, out = whole(3, 256, 256)
    launch = partial(persistent_matmul, a, b, out, (64, 64, 64))
    launch()
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        launch()
    a.neg_()
    recorded.replay()
    return out, a.double() @ b.double().T


WGMMA, LOAD, STORE = (
    r"wgmma\.mma_async",
    r"cp\.async\.bulk\.tensor\S+shared\S+global",
    r"bulk\.tensor\S+global\.shared",
)
TCGEN05, PAIR = r"tcgen05\.mma", r"tcgen05\.mma\.cta_group::2"
SQUARE = (128, 128, 64)

#: A check, and a pattern for the `evidence` that it has taken the path. Later ones build on earlier ones.
WARP_FEATURES = {
    "mma.sync": (partial(product, tile=(32, 32, 32)), r"mma\.sync"),
    "cp.async": (partial(looped_product, function=pointer_matmul, tile=(32, 32, 32)), r"cp\.async\.c"),
}
WGMMA_FEATURES = {
    "wgmma, 128-byte swizzle": (product, WGMMA),
    "wgmma, 64-byte swizzle": (partial(product, tile=(64, 64, 32)), WGMMA),
    "wgmma, 32-byte swizzle": (partial(product, tile=(64, 64, 16)), WGMMA),
    "wgmma, two panels along K": (partial(product, tile=(64, 64, 128)), WGMMA),
    "wgmma, transposed A": (partial(product, flip="a"), WGMMA),
    "wgmma, transposed B": (partial(product, tile=(64, 128, 64), flip="b"), WGMMA),
    "wgmma, narrow transposed B": (partial(product, tile=(64, 16, 64), flip="b"), WGMMA),
    "wgmma, two warpgroups": (partial(product, tile=(128, 256, 64), num_warps=8), WGMMA),
    "wgmma, A in registers": (partial(product, twice=True), WGMMA + r"[^}]*},\s*{"),
    "wgmma, bf16": (partial(product, dtype=BF16), WGMMA),
    "wgmma, tf32": (partial(product, dtype=torch.float32), WGMMA),
    "wgmma, fp8": (partial(product, dtype=FP8), WGMMA),
    "wgmma, int8": (partial(product, dtype=torch.int8, result=torch.int32), WGMMA),
    "stmatrix": (partial(product, result=FP16), "stmatrix"),
    "wgmma in flight": (partial(looped_product, function=pointer_matmul, tile=SQUARE), r"wait_group\S+ 1"),
}
TCGEN05_FEATURES = {
    "tcgen05, 128 rows": (partial(product, tile=(128, 64, 64)), TCGEN05),
    **{
        name.replace("wgmma", "tcgen05"): (launch, TCGEN05)
        for name, (launch, pattern) in WGMMA_FEATURES.items()
        if pattern == WGMMA
    },
    "tcgen05, transposed fp8": (partial(product, dtype=FP8, flip="ab"), TCGEN05),
    "tcgen05, 256 rows": (partial(product, tile=(256, 64, 64)), TCGEN05),
    "tcgen05, A in tensor memory": (partial(product, twice=True), TCGEN05 + r"\S+ \S+, \["),
    "tcgen05, epilogue in slices": (
        partial(product, tile=(128, 256, 64)),
        r"st\.global(?s:.*)tcgen05\.ld",
    ),
    "tcgen05, epilogue in slices of 64 rows": (
        partial(product, tile=(64, 256, 64)),
        r"st\.global(?s:.*)tcgen05\.ld",
    ),
    "tcgen05 in flight": (partial(looped_product, function=pointer_matmul, tile=SQUARE), TCGEN05),
    "tcgen05, chained in a loop": (partial(chained_products, schedule=""), TCGEN05),
}
PAIR_FEATURES = {
    "block pair": (partial(product, tile=(256, 64, 64), num_ctas=2), PAIR),
    "block pair, transposed B": (partial(product, tile=(256, 256, 64), flip="b", num_ctas=2), PAIR),
    "block pair, A in tensor memory": (partial(product, tile=(256, 64, 64), twice=True, num_ctas=2), PAIR),
    "block pair, TMA pipeline": (
        partial(looped_product, function=persistent_matmul, tile=(256, 128, 64), num_ctas=2),
        PAIR,
    ),
}
SCALING_FEATURES = {
    "block scaling, {} by {} in groups of {}".format(*kind): (
        partial(scaled_product, kind=kind),
        "block_scale",
    )
    for kind in microscaled.KINDS
}
TMA_FEATURES = {
    "TMA load": (partial(box, how="load"), LOAD),
    "TMA load, NaN padding": (partial(box, how="load", padding="nan"), LOAD),
    "TMA store": (partial(box, how="store"), STORE),
    "TMA reduction": (partial(box, how="add"), r"cp\.reduce\.async\.bulk"),
    "TMA, map made on the device": (partial(box, how="make"), r"tensormap\.replace"),
    "TMA pipeline": (partial(looped_product, function=products.descriptor_matmul, tile=SQUARE), LOAD),
    "TMA pipeline, persistent": (partial(looped_product, function=persistent_matmul, tile=SQUARE), LOAD),
    "TMA gather": (partial(shuffled_rows, how="gather"), "gather4"),
    "TMA scatter": (partial(shuffled_rows, how="scatter"), "scatter4"),
    "TMA pipeline, gathered": (routed_product, "gather4"),
    "TMA pipeline, blocks of scales": (blocked_scales, r"tcgen05\.cp"),
    "producer warp": (
        partial(looped_product, function=persistent_matmul, tile=(64, 128, 64), specialize=True),
        r"mbarrier\.arrive\.shared",
    ),
    "producer warps, setmaxnreg": (
        partial(
            looped_product, function=persistent_matmul, tile=(128, 256, 64), specialize=True, num_warps=8
        ),
        "setmaxnreg",
    ),
    "producer warps, split tile": (
        partial(looped_product, function=persistent_matmul, tile=SQUARE, specialize=True),
        "setmaxnreg",
    ),
    "schedule tma": (
        partial(looped_product, function=pointer_matmul, tile=(64, 64, 64), schedule="tma"),
        LOAD,
    ),
    "schedule tma, descriptors": (
        partial(looped_product, function=persistent_matmul, tile=SQUARE, schedule="tma"),
        LOAD,
    ),
    "schedule overlap": (partial(chained_products, schedule="overlap"), r"wgmma\.wait_group\S+ 1"),
    "schedule producer": (partial(chained_products, schedule="producer"), "applied producer"),
    "schedule pingpong": (partial(chained_products, schedule="pingpong"), r"\bbar(rier)?\.arrive"),
    "schedule longest_first": (partial(uneven_programs, schedule="longest_first"), "applied longest_first"),
    "schedule persistent, pointers": (
        partial(tiles_in_turn, function=products.persistent_pointer_matmul, schedule="persistent"),
        "applied persistent",
    ),
    "schedule persistent, descriptors": (
        partial(tiles_in_turn, function=products.persistent_matmul, schedule="persistent"),
        "applied persistent",
    ),
    "schedule persistent, producer": (
        partial(tiles_in_turn, function=products.persistent_matmul, schedule="persistent+producer"),
        r"applied persistent\+producer",
    ),
    "cluster, a dot by rows": (partial(product, tile=(128, 64, 64), num_ctas=2), "explicitcluster"),
    "cluster, a reduction": (partial(long_rows, width=4096, num_ctas=4), "mapa"),
    "cluster of 16": (partial(long_rows, width=4096, num_ctas=16), "mapa"),
    "schedule cluster": (partial(long_rows, width=1 << 14, num_warps=1, schedule="cluster"), "mapa"),
    "schedule multicast": (
        partial(looped_product, function=persistent_matmul, tile=SQUARE, num_ctas=2, schedule="multicast"),
        "multicast::cluster",
    ),
}
DIRECT = "global_load_lds_dword"
AMD_FEATURES = {
    "buffer loads and stores": (masked_sum, r"buffer_load(?s:.*)buffer_store"),
    "MFMA or WMMA": (product, "v_mfma|v_wmma"),
    "transposing reads, 16 bits": (partial(product, flip="ab"), "ds_read_b64_tr_b16"),
    "transposing reads, 8 bits": (partial(product, dtype=FP8, flip="ab"), "ds_read_b64_tr_b8"),
    "direct copies": (partial(looped_product, function=pointer_matmul, tile=(64, 64, 64)), DIRECT),
    "direct copies in flight": (
        partial(looped_product, function=pointer_matmul, tile=SQUARE, num_stages=4),
        DIRECT + r"(?s:.*)vmcnt\(16\)",
    ),
    "direct copies, persistent": (partial(looped_product, function=persistent_matmul, tile=SQUARE), DIRECT),
    "direct copies from buffers": (partial(chained_products, schedule=""), r"buffer_load.* lds"),
    "schedule pingpong, priorities": (partial(chained_products, schedule="pingpong"), "s_setprio"),
    "schedule pingpong, half products": (
        partial(looped_product, function=pointer_matmul, tile=SQUARE, num_warps=8, schedule="pingpong"),
        r"ds_write(?s:.*)(s_setprio 1(?s:.*)){2}",
    ),
    "schedule pingpong, turns": (
        partial(
            looped_product,
            function=pointer_matmul,
            tile=SQUARE,
            num_warps=8,
            num_stages=3,
            schedule="pingpong",
        ),
        r"s_barrier\s[^v]*s_setprio 1",
    ),
    "scaled MFMA, mxfp8": (partial(block_scaled, format="e4m3"), "v_mfma_scale_f32_32x32"),
    "scaled MFMA, mxfp4": (partial(block_scaled, format="e2m1"), "v_mfma_scale_f32_32x32"),
    "scaled MFMA, 16 rows": (
        partial(block_scaled, format="e4m3", matrix_instr_nonkdim=16),
        "scale_f32_16x16",
    ),
}
LAUNCHES = {
    "native launches": (native_launches, None),
    "native launches, descriptors": (partial(native_products, function=products.descriptor_matmul), None),
    "native launches, scratch": (partial(native_products, function=persistent_matmul), None),
    "native launches, derived maps": (
        partial(native_products, function=pointer_matmul, schedule="tma"),
        None,
    ),
    "graph capture": (graph, None),
}


def nvidia_features(capability):
    large = {9: WGMMA_FEATURES, 10: TCGEN05_FEATURES | SCALING_FEATURES, 12: SCALING_FEATURES}
    features = WARP_FEATURES | large.get(capability // 10, {}) | TMA_FEATURES
    features |= PAIR_FEATURES if capability // 10 == 10 else {}
    absent = (
        () if capability == 90 else ("producer warps, split tile", "schedule overlap", "schedule pingpong")
    )
    absent += ("cluster of 16",) * (capability >= 120)
    absent += ("TMA gather", "TMA pipeline, gathered") * (capability < 100)
    absent += ("TMA scatter", "TMA pipeline, blocks of scales") * (capability // 10 != 10)
    return {name: feature for name, feature in features.items() if name not in absent}


def evidence(kernel):
    code = kernel.asm.get("ptx") or kernel.asm.get("amdgcn", "")
    return f"applied {getattr(kernel.metadata, 'applied_schedule', '')}\n{code}"


def check(launch, pattern, small):
    kernels, run = [], terrazzo.JITFunction.run

    def watched(*args, **kwargs):
        kernels.append(run(*args, **kwargs))
        return kernels[-1]

    with mock.patch.object(terrazzo.JITFunction, "run", watched if pattern else run):
        for _ in range(1 if small else 5):
            actual, expected = launch(2 if small else 24)
            torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
    return {"is_used": not pattern or any(re.search(pattern, evidence(x)) for x in kernels)}


def main():
    options = steps.parser(__doc__).parse_args()
    target = terrazzo.runtime.driver.active.get_current_target()
    features = (AMD_FEATURES if target.backend == "hip" else nvidia_features(target.arch)) | LAUNCHES
    checks = {name: partial(check, *feature, options.small) for name, feature in features.items()}
    if not torch.cuda.is_available():
        del checks["graph capture"]
    return steps.run(checks, options)


if __name__ == "__main__":
    sys.exit(main())
