"""The generator's second layer: an expression of any given type and shape."""

import dataclasses
import itertools
import math

from .accesses import FLOATS, INTEGERS, MAX_ELEMENTS, Accesses


@dataclasses.dataclass
class Variable:
    name: str
    dtype: str
    shape: tuple
    #: For a tile of pointers: the mask that goes with it, if any, and whether its addresses differ.
    is_pointer: bool = False
    mask: str | None = None
    distinct: bool = False
    used: bool = False


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def cast(text, source, target):
    return text if source == target else f"{text}.to(tl.{target})"


class Expressions(Accesses):
    """Each production takes `(dtype, shape, depth)`, and returns None if it cannot make that."""

    def __init__(self, seed):
        super().__init__(seed)
        self.variables = []
        rare = [
            self.scan,
            self.permuted,
            self.sliced,
            self.reshaped,
            self.gathered,
            self.joined,
            self.unusual,
        ]
        # Each kernel has a few of these often, rather than all of them seldom.
        self.productions = {self.arithmetic: 12, self.selected: 2, self.converted: 2, self.repeated: 2}
        self.productions |= {production: self.pick([0, 0, 0.5, 3]) for production in rare}
        self.productions |= {self.reduced: self.pick([0, 1, 5]), self.dot: self.pick([0, 0, 1, 6])}

    def expression(self, dtype, shape, depth):
        while depth > 0 and self.chance(0.8):
            if text := self.weighted(self.productions)(dtype, shape, depth - 1):
                return text
        return (self.chance(0.7) and self.variable(dtype, shape)) or self.leaf(dtype, shape)

    def leaf(self, dtype, shape):
        if dtype == "int1":
            mask = self.chance(0.5) and shape and self.mask(shape)
            return f"tl.broadcast_to({mask}, {shape})" if mask else self.comparison(shape, 0)
        if self.chance(0.08):
            return f"tl.full({shape}, {self.pick(self.scalars)}, tl.int32).to(tl.{dtype})"
        if self.chance(0.08) and len(shape) == 1:
            return f"{self.index(shape[0], False)}.to(tl.{dtype})"
        stored = dtype if dtype in self.dtypes else self.pick(self.dtypes)
        if shape and self.chance(0.04):
            return cast(f"tl.load({self.window(stored, shape)})", stored, dtype)
        pointers, mask = self.access(stored, shape, distinct=False)
        others = ["0", "3", "-1" if stored[0] != "u" else "1", self.variable(stored, shape) or "2"]
        other = f", {self.pick(others)}" if self.chance(0.7) else ""
        options = (f", {mask}{other}" if mask else "") + ", volatile=True" * self.chance(0.02)
        return cast(f"tl.load({pointers}{options})", stored, dtype)

    def access(self, dtype, shape, distinct):
        """Pointers and their mask."""
        known = [v for v in self.variables if v.is_pointer and (v.dtype, v.shape) == (dtype, shape)]
        if (known := [v for v in known if v.distinct >= distinct]) and self.chance(0.8):
            variable = self.pick(known)
            return variable.name, variable.mask if self.chance(0.7) else self.mask(shape)
        offsets = [
            v.name for v in self.variables if (v.dtype, v.shape, v.is_pointer) == ("int32", shape, False)
        ]
        if offsets and not distinct and self.chance(0.3):
            offset = self.pick(offsets)
            return f"({self.base(dtype)} + {offset})", f"(({offset} < {self.limit(0)}) & ({offset} > -9))"
        if shape and self.chance(0.06):
            return self.hazardous(dtype, shape)
        if shape and self.chance(0.06):
            return self.rearranged(dtype, shape, distinct), self.mask(shape)
        if self.chance(0.06) and not distinct:
            return f"({self.base(dtype)} + {self.expression('int32', shape, 1)} % 50)", self.mask(shape)
        mask = self.expression("int1", shape, 1) if self.chance(0.05) else self.mask(shape)
        return self.pointers(dtype, shape, distinct), mask

    def variable(self, dtype, shape):
        """A recent variable, bent into shape."""
        candidates = [v for v in self.variables if not v.is_pointer]
        candidates.sort(key=lambda v: self.random.random() + v.used / 2 + (v.shape != shape) / 2)
        for variable in candidates:
            if text := self._bent(variable, shape):
                variable.used = True
                return text + f".to(tl.{dtype})" * (text != variable.name or variable.dtype != dtype)
        return None

    def _bent(self, variable, shape):
        name, own = variable.name, variable.shape
        for order in itertools.permutations(range(len(own))):
            if tuple(own[axis] for axis in order) == shape and (own != shape or self.chance(0.9)):
                return name if list(order) == sorted(order) else f"tl.permute({name}, {order})"
        for axis in self.random.sample(range(3), 3):
            if axis < len(shape) and shape[:axis] + shape[axis + 1 :] == own:
                return f"tl.broadcast_to(tl.expand_dims({name}, {axis}), {shape})"
            if axis < len(own) and own[:axis] + own[axis + 1 :] == shape:
                return self._fold(name, variable.dtype, axis)
        return name if own == shape else None

    def comparison(self, shape, depth):
        dtype = self.pick(self.dtypes)
        lhs, rhs = self.expression(dtype, shape, depth), self.operand(dtype, shape, depth)
        return f"({lhs} {self.pick(['<', '<=', '>', '>=', '==', '!='])} {rhs})"

    def operand(self, dtype, shape, depth):
        """Something that broadcasts to `shape`."""
        kind = self.weighted({"same": 6, "scalar": 1, "literal": 2 * (dtype != "int1")})
        if kind == "literal":
            return str(self.pick([0, 1, 2, 3]))
        return self.expression(dtype, shape if kind == "same" else (), depth)

    def arithmetic(self, dtype, shape, depth):
        if dtype == "int1" and self.chance(0.6):
            return self.comparison(shape, depth)
        x, y = self.expression(dtype, shape, depth), self.operand(dtype, shape, depth)
        if dtype == "int1":
            return f"({self.pick(['', '~'])}{x} {self.pick('&|^')} {y})"
        if self.chance(0.65):
            return f"({x} {self.pick('++-*')} {y})"
        forms = [f"tl.maximum({x}, {y})", f"tl.minimum({x}, {y})", f"tl.abs({x})", f"(-{x})"]
        if dtype in FLOATS:
            forms += [f"({x} * 0.5)", f"({x} % 3.0)", f"tl.maximum({x}, {y}, tl.PropagateNan.ALL)"]
            forms += [f"tl.floor(tl.sqrt_rn(tl.abs({x}.to(tl.float32))))"]
        else:
            forms += [f"({x} {operator} {y})" for operator in ("//", "%", "&", "|", "^", "<<", ">>")]
        return f"{self.pick(forms)}.to(tl.{dtype})"

    def selected(self, dtype, shape, depth):
        condition = self.expression("int1", shape if self.chance(0.9) else (), depth)
        x, y = self.expression(dtype, shape, depth), self.operand(dtype, shape, depth)
        return f"tl.where({condition}, {x}, {y})"

    def converted(self, dtype, shape, depth):
        source = self.pick([*self.dtypes * 3, "int1", self.pick(FLOATS), self.pick(INTEGERS)])
        return cast(self.expression(source, shape, depth), source, dtype)

    def repeated(self, dtype, shape, depth):
        if not shape:
            return None
        axis = self.random.randrange(len(shape))
        source = self.expression(dtype, shape[:axis] + shape[axis + 1 :], depth)
        return f"tl.broadcast_to(tl.expand_dims({source}, {axis}), {shape})"

    def _fold(self, text, dtype, axis):
        if dtype in ("int1", "bfloat16", "float16") and (dtype == "int1" or self.chance(0.8)):
            text, dtype = (
                (f"{text}.to(tl.int32)", "int32")
                if dtype == "int1"
                else (f"{text}.to(tl.float32)", "float32")
            )
        name = self.weighted(
            {"sum": 8, "max": 4, "min": 2, "argmax": 1, "argmin": 1, "xor_sum": dtype in INTEGERS}
        )
        return f"tl.{name}({text}, {axis})"

    def reduced(self, dtype, shape, depth):
        axis = self.pick([len(shape), self.random.randint(0, len(shape))])
        whole = (*shape[:axis], self.pick(self.sizes), *shape[axis:])
        if len(whole) > 3 or math.prod(whole) > MAX_ELEMENTS:
            return None
        if not shape and self.chance(0.3) and (larger := self.shape()):
            whole, axis = larger, None
        source = self.pick(self.dtypes) if dtype == "int1" else dtype
        x = self.expression(source, whole, depth)
        if axis is None:
            return f"tl.{self.pick(['sum', 'max'])}({x}).to(tl.{dtype})"
        if self.chance(0.1):
            pair = f"({x}.to(tl.int32), {self.expression(source, whole, depth)}.to(tl.float32))"
            return f"tl.reduce({pair}, {axis}, sum_and_least)[{self.pick([0, 1])}].to(tl.{dtype})"
        branching = math.prod(whole) < 300 and self.chance(0.1)
        return (
            f"tl.reduce({x}, {axis}, larger)" if branching else self._fold(x, source, axis)
        ) + f".to(tl.{dtype})"

    def scan(self, dtype, shape, depth):
        if not shape or dtype == "int1":
            return None
        x, axis, reverse = (
            self.expression(dtype, shape, depth),
            self.random.randrange(len(shape)),
            self.chance(0.3),
        )
        pair = f"({x}.to(tl.int32) | 1, {self.expression('int32', shape, depth)})"
        forms = {
            f"tl.cumsum({x}, {axis}, {reverse})": 4,
            f"tl.associative_scan({x}, {axis}, last_nonzero, {reverse})": 1,
            f"tl.associative_scan({pair}, {axis}, compose, {reverse})[1]": 1,
        }
        return f"{self.weighted(forms)}.to(tl.{dtype})"

    def permuted(self, dtype, shape, depth):
        if len(shape) < 2:
            return None
        order = self.pick(list(itertools.permutations(range(len(shape))))[1:])
        source = tuple(shape[order.index(axis)] for axis in range(len(shape)))
        return f"tl.permute({self.expression(dtype, source, depth)}, {order})"

    def sliced(self, dtype, shape, depth):
        if not shape:
            return None
        axis, step = self.random.randrange(len(shape)), self.pick([1, 1, 2])
        reach = (shape[axis] - 1) * step + 1
        size = self.pick([size for size in self.sizes if size > reach] + [reach + 1])
        if self.chance(0.3) or math.prod(resized(shape, axis, size)) > MAX_ELEMENTS:
            return f"tl.flip({self.expression(dtype, shape, depth)}, {axis})"
        start = self.random.randint(0, size - reach)
        subscript = ", ".join(resized((":",) * len(shape), axis, f"{start}:{start + reach}:{step}"))
        return f"{self.expression(dtype, resized(shape, axis, size), depth)}[{subscript}]"

    def reshaped(self, dtype, shape, depth):
        total = math.prod(shape)
        factor = self.pick([k for k in range(1, 33) if total % k == 0])
        source = self.pick([(total,), shape[::-1], (factor, total // factor), (total // factor, factor)])
        return f"tl.reshape({self.expression(dtype, source, depth)}, {shape})" if shape else None

    def gathered(self, dtype, shape, depth):
        if not shape:
            return None
        axis = self.random.randrange(len(shape))
        source = resized(shape, axis, self.pick(self.sizes))
        if math.prod(source) > MAX_ELEMENTS:
            return None
        indices = self.expression(self.pick(["int32", "int32", "int64", "uint8"]), shape, depth)
        return f"tl.gather({self.expression(dtype, source, depth)}, {indices}, {axis})"

    def joined(self, dtype, shape, depth):
        axis = self.random.randrange(len(shape)) if shape else 0
        if not shape or shape[axis] == 1 or self.chance(0.2):
            halves = (self.expression(dtype, shape, depth) for _ in range(2))
            return f"tl.split(tl.join({', '.join(halves)}))[{self.pick([0, 1])}]"
        if shape[-1] % 2 == 0 and self.chance(0.5):
            halves = (self.expression(dtype, (*shape[:-1], shape[-1] // 2), depth) for _ in range(2))
            return f"tl.interleave({', '.join(halves)})"
        first = self.random.randrange(1, shape[axis])
        parts = (
            self.expression(dtype, resized(shape, axis, size), depth) for size in (first, shape[axis] - first)
        )
        return f"tl.cat({', '.join(parts)}, dim={axis})"

    def dot(self, dtype, shape, depth):
        inner = self.pick(self.sizes)
        if len(shape) < 2 or math.prod(shape) // min(shape[-2:]) * inner > MAX_ELEMENTS:
            return None
        operand = dtype if dtype in FLOATS and self.chance(0.6) else self.pick(["int8", "float16", "float32"])
        total = {"int8": "int32", "float64": "float64"}.get(operand, "float32")
        lhs = self.expression(operand, (*shape[:-1], inner), depth)
        rhs = self.expression(operand, (*shape[:-2], inner, shape[-1]), depth)
        acc = f", {self.expression(total, shape, 0)}" if self.chance(0.6) else ""
        return cast(f"tl.dot({lhs}, {rhs}{acc}, out_dtype=tl.{total})", total, dtype)

    def unusual(self, dtype, shape, depth):
        """Ops that take a path of their own through a back end."""
        if len(shape) == 1 and self.chance(0.4):
            size = self.pick(self.sizes)
            mask = f", {self.bound(size)}" if self.chance(0.5) else ""
            return cast(
                f"tl.histogram({self.expression('int32', (size,), depth)}, {shape[0]}{mask})", "int32", dtype
            )
        if self.chance(0.2):
            narrowed = (
                f"{self.expression('float32', shape, depth)}.to(tl.{self.pick(['float8e5', 'float8e4nv'])})"
            )
            return cast(f"{narrowed}.to(tl.float32)", "float32", dtype)
        if shape and shape[-1] in (2, 4, 8, 16, 32) and self.chance(0.4):
            return cast(f"tl.sort({self.expression('int32', shape, depth)})", "int32", dtype)
        x, y = (self.expression("int32", shape, depth) for _ in range(2))
        if math.prod(shape) < 300 and shape and self.chance(0.5):
            return cast(f"tl.map_elementwise({self.pick(['larger', 'halvings'])}, {x}, {y})", "int32", dtype)
        return cast(f"(tl.sin(({x} % 8).to(tl.float32) * {self.pick([1.0, 1e9])}) > 0.5)", "int1", dtype)
