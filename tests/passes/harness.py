"""Builds a function around a few ops, and runs it in the interpreter."""

import numpy as np
from terrazzo import interpreter, ir
from terrazzo.ir import Block, Builder, Expr, Function, Parameter, Type, numerics, ops, types

_DTYPES = {numerics.numpy_dtype(t): t for t in map(ir.DType.named, ["i1", "f16", "bf16", "f32", "f64"])}
_DTYPES |= {np.dtype(f"{k}{n}"): ir.DType.named(f"{k}{8 * n}") for k in "iu" for n in (1, 2, 4, 8)}


def _in_memory(dtype):
    return types.u8 if dtype is types.i1 else dtype


def addresses(b, base, shape):
    offsets = b.reshape(b.emit(ops.iota, size=int(np.prod(shape))), shape)
    return Expr(b, base).apply(ops.addptr, offsets).value


class Program:
    """`body(b, *tiles, *pointers)` is given `inputs` as tiles and `buffers` as pointers. It returns tiles."""

    def __init__(self, body, *inputs, buffers=()):
        self.arrays = [np.array(array) for array in (*inputs, *buffers)]
        dtypes = [_DTYPES[array.dtype] for array in self.arrays]
        block = Block(Type(types.pointer_to(_in_memory(dtype))) for dtype in dtypes)
        b, tiles = Builder(block), []
        for base, dtype, array in zip(block.args, dtypes, self.arrays[: len(inputs)], strict=False):
            other, mask = b.const(0, _in_memory(dtype), array.shape), b.const(True, types.i1, array.shape)
            tiles.append(b.cast(b.emit(ops.load, addresses(b, base, array.shape), other, mask), dtype))
        results = body(b, *tiles, *block.args[len(inputs) :])
        for result in results if isinstance(results, list | tuple) else [results]:
            tile = result.value if isinstance(result, Expr) else result
            self.arrays.append(np.zeros(tile.shape, numerics.numpy_dtype(tile.dtype)))
            block.args.append(ir.Value(Type(types.pointer_to(_in_memory(tile.dtype)))))
            pointers, mask = addresses(b, block.args[-1], tile.shape), b.const(True, types.i1, tile.shape)
            b.create(ops.store, [pointers, b.cast(tile, _in_memory(tile.dtype)), mask])
        self.function = Function("test", [Parameter(f"p{k}") for k in range(len(block.args))], block)
        self._inputs = len(inputs)

    def run(self, function=None):
        """The buffers and then the results, after running the function or a rewritten form of it."""
        function = function or self.function
        ir.verify(function)
        arrays = [array.copy() for array in self.arrays]
        extents = [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]
        interpreter.run(function, (1, 1, 1), [first for first, _ in extents], extents)
        return arrays[self._inputs :]

    def check(self, rewrite):
        """Assert that `rewrite` keeps the meaning and leaves its input alone, and return its output."""
        text = ir.to_text(self.function)
        rewritten = rewrite(self.function)
        assert ir.to_text(self.function) == text
        for after, before in zip(self.run(rewritten), self.run(), strict=True):
            assert_same(after, before)
        return rewritten


def assert_same(actual, expected):
    """Equal to the bit, but for the payloads of NaNs."""
    both_nan = (actual != actual) & (expected != expected)
    same = actual.view(f"u{actual.itemsize}") == expected.view(f"u{expected.itemsize}")
    assert np.all(same | both_nan), f"{actual}\n!=\n{expected}"


def kinds(function):
    return [op.kind for op in function.body.walk()]


def region(b, values, fill):
    """A region whose arguments are typed as the elements of `values`, written with `Expr`s."""
    return block(b, [Type(value.dtype) for value in values], fill)


def block(b, arg_types, fill):
    return b.region(arg_types, lambda *args: values_of(fill(*(Expr(b, arg) for arg in args))))


def values_of(items):
    return [item.value if isinstance(item, Expr) else item for item in items]


def branch(condition, if_true, if_false):
    b = condition.b
    regions = [block(b, (), if_true), block(b, (), if_false)]
    return [Expr(b, value) for value in b.create(ops.if_, [condition.value], regions)]


def loop(start, stop, step, initial, body):
    b, operands = stop.b, values_of([stop.like(start), stop, stop.like(step), *initial])
    regions = [block(b, [value.type for value in operands[2:]], body)]
    return [Expr(b, value) for value in b.create(ops.for_, operands, regions)]


def repeat(initial, condition, body):
    b, operands = initial[0].b, values_of(initial)
    regions = [block(b, [value.type for value in operands], fill) for fill in (condition, body)]
    return [Expr(b, value) for value in b.create(ops.while_, operands, regions)]


def load(base, offset, **attrs):
    b, pointer = offset.b, offset.like(base).apply(ops.addptr, offset).value
    other, mask = b.const(0, base.dtype.pointee, pointer.shape), b.const(True, types.i1, pointer.shape)
    return Expr(b, b.emit(ops.load, pointer, other, mask, **attrs))


def write(kind, base, offset, value, **attrs):
    b, pointer = offset.b, offset.like(base).apply(ops.addptr, offset).value
    results = b.create(kind, [pointer, value.value, b.const(True, types.i1, pointer.shape)], **attrs)
    return [Expr(b, result) for result in results]
