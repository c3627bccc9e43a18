"""Kernels whose programs share memory, and order their accesses with atomics. `checks.py` times them."""

import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def locked_norm_backward(
    dy, x, weight, means, scales, dx, weight_sums, bias_sums, locks, width,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each row adds to its group's sums under a lock. The locks are followed by flags of first use."""
    row, j = tl.program_id(0), tl.arange(0, BLOCK)
    inside, group = j < width, row % GROUPS
    gradient, scale = tl.load(dy + row * width + j, inside), tl.load(scales + row)
    normal = tl.where(inside, (tl.load(x + row * width + j, inside) - tl.load(means + row)) * scale, 0.0)
    weighted = gradient * tl.load(weight + j, inside)
    correction = (normal * tl.sum(normal * weighted) + tl.sum(weighted)) / width
    tl.store(dx + row * width + j, (weighted - correction) * scale, inside)
    weight_sum, bias_sum, at = gradient * normal, gradient, group * width + j
    while tl.atomic_cas(locks + group, 0, 1) == 1:
        pass
    if tl.load(locks + GROUPS + group) == 0:
        tl.atomic_xchg(locks + GROUPS + group, 1, sem="relaxed")
    else:
        weight_sum += tl.load(weight_sums + at, inside)
        bias_sum += tl.load(bias_sums + at, inside)
    tl.store(weight_sums + at, weight_sum, inside)
    tl.store(bias_sums + at, bias_sum, inside)
    tl.debug_barrier()
    tl.atomic_xchg(locks + group, 0)


@terrazzo.jit
def split_matmul(a, b, c, N, K, TILE: tl.constexpr):
    """Axis 2 of the grid splits K. Sizes are multiples of the tile, and `c` starts as zeros."""
    i = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    j = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(tl.program_id(2) * TILE, K, tl.num_programs(2) * TILE):
        k = start + tl.arange(0, TILE)
        total += tl.dot(tl.load(a + i * K + k[None, :]), tl.load(b + k[:, None] * N + j))
    tl.atomic_add(c + i * N + j, total)


@terrazzo.jit
def last_one_sums(x, partial, arrivals, out, n, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr):
    """The last program to arrive adds up what all have left, and clears the counter for the next launch."""
    program, count = tl.program_id(0), tl.num_programs(0)
    i = program * BLOCK + tl.arange(0, BLOCK)
    tl.store(partial + program, tl.sum(tl.load(x + i, i < n)))
    if tl.atomic_add(arrivals, 1) == count - 1:
        others = tl.arange(0, PROGRAMS)
        tl.store(out, tl.sum(tl.load(partial + others, others < count)))
        tl.store(arrivals, 0)


@terrazzo.jit
def look_back_scan(x, out, totals, prefixes, states, n, BLOCK: tl.constexpr):
    """Decoupled look-back. A block's state is 1 once its total is known, and 2 once its prefix is."""
    block = tl.program_id(0)
    i = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, i < n)
    tl.store(totals + block, tl.sum(values))
    tl.atomic_xchg(states + block, 1, sem="release")
    before, other = 0.0, block - 1
    while other >= 0:
        state = tl.atomic_add(states + other, 0, sem="acquire")
        if state == 2:
            before, other = before + tl.load(prefixes + other), -1
        elif state == 1:
            before, other = before + tl.load(totals + other), other - 1
    tl.store(prefixes + block, before + tl.sum(values))
    tl.atomic_xchg(states + block, 2, sem="release")
    tl.store(out + i, before + tl.cumsum(values, 0), i < n)


@terrazzo.jit
def histogram(keys, counts, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.load(keys + i, i < n), 1, i < n)


@terrazzo.jit
def bucket_sort(keys, ends, order, n, BLOCK: tl.constexpr):
    """`ends` starts with each bucket's start."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place = tl.atomic_add(ends + tl.load(keys + i, i < n), 1, i < n)
    tl.store(order + place, i, i < n)


@terrazzo.jit
def permute(x, sources, targets, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.load(targets + i, i < n), tl.load(x + tl.load(sources + i, i < n), i < n), i < n)


@terrazzo.jit
def interleave(even, odd, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + 2 * i, tl.load(even + i))
    tl.store(out + 2 * i + 1, tl.load(odd + i))


@terrazzo.jit
def scale_rows(x, gain, out, saved_gain, width, BLOCK: tl.constexpr):
    """Every program also stores the same row of gains."""
    j = tl.arange(0, BLOCK)
    gains, at = tl.load(gain + j, j < width), tl.program_id(0) * width + j
    tl.store(out + at, tl.load(x + at, j < width) * gains, j < width)
    tl.store(saved_gain + j, gains, j < width)
