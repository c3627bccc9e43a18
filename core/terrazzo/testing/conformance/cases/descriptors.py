"""Block pointers and tensor descriptors."""

import numpy as np

import terrazzo
import terrazzo.language as tl
from terrazzo.testing.conformance.catalog import parametrize
from terrazzo.tools.tensor_descriptor import TensorDescriptor

MATRIX = np.arange(1, 41, dtype=np.float32).reshape(5, 8)


def block_of(matrix, row, column, shape, padding=0):
    padded = np.pad(matrix, 16, constant_values=padding)
    return padded[16 + row :, 16 + column :][: shape[0], : shape[1]]


@parametrize(("row", "column"), [(0, 0), (3, 6), (-2, -1), (7, 0)])
def test_block_pointer_loads_are_padded(check, row, column):
    code = """
        block = tl.make_block_ptr(X, (5, 8), (8, 1), (0, 0), (3, 4), (1, 0))
        block = tl.advance(block, (at[0], 0)).advance((0, at[1]))
        tl.load(block, boundary_check=(0, 1)), tl.load(block, boundary_check=(1, 0), padding_option="nan")
    """
    expected = tuple(block_of(MATRIX, row, column, (3, 4), padding) for padding in (0, np.nan))
    check(code, expected, x=MATRIX, at=np.int32([row, column]))


def test_block_pointers_advance_in_a_loop(launch):
    @terrazzo.jit
    def transpose(X, Out, m, n):
        source = tl.make_block_ptr(X, (n, m), (1, n), (0, 0), (3, 8), (0, 1))
        target = tl.make_block_ptr(Out, (n, m), (m, 1), (0, 0), (3, 8), (1, 0))
        for _ in range(0, n, 3):
            tile = tl.load(source, boundary_check=(0, 1))
            tl.store(target, tile.to(target.dtype.element_ty), boundary_check=(0, 1))
            source, target = source.advance((3, 0)), target.advance((3, 0))

    out = np.zeros(48, np.float16)
    launch(transpose, (1,), MATRIX, out, 5, 8)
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


@parametrize(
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


@parametrize("padding", ["zero", "nan"])
def test_descriptors_made_on_the_host(launch, padding):
    @terrazzo.jit
    def kernel(source: tl.tensor_descriptor, Out):
        tl.store(Out + tl.arange(0, 8).reshape(source.block_shape), source.load([4, 4]))

    out = np.zeros((2, 4), np.float32)
    launch(kernel, (1,), TensorDescriptor(MATRIX, [5, 8], [8, 1], [2, 4], padding), out)
    np.testing.assert_array_equal(out, block_of(MATRIX, 4, 4, (2, 4), 0 if padding == "zero" else np.nan))
