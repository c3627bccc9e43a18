import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.tools.tensor_descriptor import TensorDescriptor

MATRIX = np.arange(1, 41, dtype=np.float32).reshape(5, 8)


def block_of(matrix, row, column, shape, padding=0):
    padded = np.pad(matrix, 16, constant_values=padding)
    return padded[16 + row :, 16 + column :][: shape[0], : shape[1]]


def test_masked_lanes_read_other_or_zero(check):
    x = np.float16([1, 2, 3])
    code = """
        i = tl.arange(0, 5)
        hinted = tl.load(X + i, i < 3, cache_modifier=".cg", eviction_policy="evict_last", volatile=True)
        hinted, tl.load(X + i, mask=i < 2, other=-i), tl.load(X + 9, mask=False, other=7)
    """
    check(code, (np.float16([1, 2, 3, 0, 0]), np.float16([1, 2, -2, -3, -4]), np.float16(7)), x=x)


def test_store_converts_and_broadcasts(check):
    code = """
        rows, columns = tl.arange(0, 2)[:, None], tl.arange(0, 3)
        tl.store(X + 3 * rows + columns, columns * 1.75, mask=rows > 0, cache_modifier=".wt")
        tl.debug_barrier()
        X.store(-1)
        tl.debug_barrier()
        tl.load(X + tl.arange(0, 6))
    """
    check(code, np.int16([-1, 9, 9, 0, 1, 3]), x=np.full(6, 9, np.int16))


def test_bools_are_bytes(check):
    code = """
        tl.store(X + tl.arange(0, 3), y)
        tl.debug_barrier()
        x, tl.load(X.to(tl.pointer_type(tl.uint8)) + tl.arange(0, 3))
    """
    x = np.array([True, False, False])
    check(code, (x.copy(), np.uint8([0, 1, 1])), x=x, y=np.int32([0, 256, -1]))


@pytest.mark.parametrize(
    ("name", "reference", "type"),
    [
        ("add", np.add, np.float16),
        ("add", np.add, np.int64),
        ("max", np.maximum, np.float32),
        ("max", np.maximum, np.uint32),
        ("min", np.minimum, np.float64),
        ("and", np.bitwise_and, np.int32),
        ("or", np.bitwise_or, np.int32),
        ("xor", np.bitwise_xor, np.uint64),
        ("xchg", lambda old, new: new, np.float32),
    ],
)
def test_atomic_updates(check, name, reference, type):
    x, y = np.array([5, -3, -6, 12]).astype(type), np.array([-2, -7, 3, 1]).astype(type)
    code = f"""
        i = tl.arange(0, 4)
        old = tl.atomic_{name}(X + i, y, mask=i < 3, sem="relaxed", scope="cta")
        tl.debug_barrier()
        old[:3], tl.load(X + i)
    """
    check(code, (x[:3].copy(), np.append(reference(x, y)[:3], x[3])), x=x, y=y)


def test_atomic_cas(check):
    code = """
        old = tl.atomic_cas(X + tl.arange(0, 2), 1, 9)
        tl.debug_barrier()
        old, tl.load(X + tl.arange(0, 2))
    """
    check(code, (np.int32([1, 2]), np.int32([9, 2])), x=np.int32([1, 2]))


@pytest.mark.parametrize("type", [bool, np.float16, np.int64])
def test_atomic_load_and_store(check, type):
    code = """
        tl.atomic_store(X + 1, 1)
        tl.debug_barrier()
        tl.atomic_load(X + tl.arange(0, 3))
    """
    check(code, np.array([1, 1, 0], type), x=np.array([1, 0, 0], type))


def test_atomic_poll(check):
    code = "tl.atomic_poll(X, 4), tl.atomic_poll(X + tl.arange(0, 2), 4, timeout_ns=100)"
    check(code, (np.True_, np.array([True, False])), x=np.int32([4, 5]))


@pytest.mark.parametrize(("row", "column"), [(0, 0), (3, 6), (-2, -1), (7, 0)])
def test_block_pointer_loads_are_padded(check, row, column):
    code = """
        block = tl.make_block_ptr(X, (5, 8), (8, 1), (0, 0), (3, 4), (1, 0))
        block = tl.advance(block, (at[0], 0)).advance((0, at[1]))
        tl.load(block, boundary_check=(0, 1)), tl.load(block, boundary_check=(1, 0), padding_option="nan")
    """
    expected = tuple(block_of(MATRIX, row, column, (3, 4), padding) for padding in (0, np.nan))
    check(code, expected, x=MATRIX, at=np.int32([row, column]))


def test_block_pointers_advance_in_a_loop(mode):
    @terrazzo.jit
    def transpose(X, Out, m, n):
        source = tl.make_block_ptr(X, (n, m), (1, n), (0, 0), (3, 8), (0, 1))
        target = tl.make_block_ptr(Out, (n, m), (m, 1), (0, 0), (3, 8), (1, 0))
        for _ in range(0, n, 3):
            tile = tl.load(source, boundary_check=(0, 1))
            tl.store(target, tile.to(target.dtype.element_ty), boundary_check=(0, 1))
            source, target = source.advance((3, 0)), target.advance((3, 0))

    out = np.zeros(48, np.float16)
    transpose[(1,)](MATRIX, out, 5, 8)
    np.testing.assert_array_equal(out, np.append(MATRIX.T, np.zeros(8)))


DESCRIBE = "d = tl.make_tensor_descriptor(X, [5, 8], [8, 1], [2, 4]"
RELOAD = "tl.debug_barrier()\ntl.load(X + tl.arange(0, 40).reshape(5, 8))"


def test_descriptor_loads_are_padded(check):
    code = (
        f"{DESCRIBE}, 'nan')\nd.load([4, 6]), tl.load_tensor_descriptor(d, [-1, 0]), d.shape[1], d.strides[0]"
    )
    blocks = (block_of(MATRIX, *at, (2, 4), np.nan) for at in ((4, 6), (-1, 0)))
    check(code, (*blocks, np.int32(8), np.int64(8)), x=MATRIX)


def test_descriptor_stores_are_clipped(check):
    expected = MATRIX.copy()
    expected[4, 6:], expected[0, :4] = -1, -2
    code = f"""{DESCRIBE})
d.store([4, 6], tl.full(d.block_shape, -1, d.dtype))
tl.store_tensor_descriptor(d, [-1, 0], tl.full((2, 4), -2, tl.int32))
{RELOAD}"""
    check(code, expected, x=MATRIX.copy())


@pytest.mark.parametrize(
    ("name", "reference"),
    {
        "add": np.add,
        "min": np.minimum,
        "max": np.maximum,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }.items(),
)
def test_descriptor_reductions(check, name, reference):
    x, expected = MATRIX.astype(np.int32), MATRIX.astype(np.int32)
    expected[4, 4:] = reference(x[4, 4:], 38)
    check(f"{DESCRIBE})\nd.atomic_{name}([4, 4], tl.full((2, 4), 38, tl.int32))\n{RELOAD}", expected, x=x)


def test_descriptor_gather_and_scatter(check):
    describe, rows = "d = tl.make_tensor_descriptor(X, [5, 8], [8, 1], [1, 4])", np.int32([3, 9, 0, -1])
    gathered = np.vstack([block_of(MATRIX, row, 6, (1, 4)) for row in rows])
    check(f"{describe}\nd.gather(r, 6)", gathered, x=MATRIX, r=rows)
    scattered = MATRIX.copy()
    scattered[[3, 0], 6:] = -gathered[[0, 2], :2]
    check(f"{describe}\nd.scatter(-y, r, 6)\n{RELOAD}", scattered, x=MATRIX.copy(), y=gathered, r=rows)


@pytest.mark.parametrize("padding", ["zero", "nan"])
def test_descriptors_made_on_the_host(mode, padding):
    @terrazzo.jit
    def kernel(source: tl.tensor_descriptor, Out):
        tl.store(Out + tl.arange(0, 8).reshape(source.block_shape), source.load([4, 4]))

    out = np.zeros((2, 4), np.float32)
    kernel[(1,)](TensorDescriptor(MATRIX, [5, 8], [8, 1], [2, 4], padding), out)
    np.testing.assert_array_equal(out, block_of(MATRIX, 4, 4, (2, 4), 0 if padding == "zero" else np.nan))
