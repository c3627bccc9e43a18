"""The kernel that the other files here were made from. They record its lines, so leave it as it is."""

import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def row_sums(x, out, width, FORM: tl.constexpr):
    total = tl.zeros((16,), FORM[0])
    for start in range(0, width, 16):
        i = start + tl.arange(0, 16)
        total += tl.load(x + tl.program_id(0) * width + i, i < width)
    tl.device_assert(width < 100, "too wide")
    tl.store(out + tl.program_id(0), tl.sum(total) * FORM[1])
