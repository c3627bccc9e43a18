"""The generator's last layer: statements, and whole kernels."""

import contextlib
import dataclasses
import itertools
import math

from .accesses import FLOATS, along
from .cases import Case
from .expressions import Expressions, Variable, cast


class Statements(Expressions):
    #: The size of the grid, if the kernel has chosen one.
    programs = None

    def __init__(self, seed):
        super().__init__(seed)
        self.lines, self.nesting, self.loops = ["pid = tl.program_id(0)"], 0, 0
        self._names, self._published = itertools.count(), 0
        self._shapes = [self.shape() for _ in range(2)]

    def body(self):
        self.statements(self.random.randint(2, 8))

    def line(self, text):
        self.lines.append("    " * self.nesting + text)

    def statements(self, count):
        for _ in range(count):
            inner, nested = 3 * bool(self.nesting), 2 * (self.nesting < 2 and bool(self.variables))
            self.weighted(
                {
                    self.define: 6,
                    self.update: 2 + 3 * inner,
                    self.store: 4,
                    self.atomic: 0.6,
                    self.define_pointers: 1.5,
                    self.advance: 0.5 + inner,
                    self.swap: 0.3 * inner,
                    self.for_loop: 1.5 * nested,
                    self.while_loop: 0.3 * nested,
                    self.branch: 0.7 * nested,
                    self.leave: 0.1 * inner,
                    self.long_chain: 0.1,
                    self.product_loop: 0.5 * (self.nesting < 2),
                    self.define_offsets: 0.4,
                    self.summing_loop: 0.6 * (self.nesting < 2),
                    self.walking_loop: 1.2 * (self.nesting < 2),
                }
            )()

    def typical(self):
        """A type and a shape, which are mostly ones that the kernel has already."""
        shapes = self._shapes + [variable.shape for variable in self.variables]
        return self.pick(self.dtypes), self.pick(shapes) if self.chance(0.8) else self.shape()

    def depth(self):
        return self.pick([0, 1, 1, 2, 2, 3])

    def define(self):
        dtype, shape = self.typical()
        variable = Variable(f"v{next(self._names)}", "int1" if self.chance(0.07) else dtype, shape)
        self.line(f"{variable.name} = {self.expression(variable.dtype, shape, self.depth())}")
        self.variables.append(variable)

    def update(self):
        if not (variables := [v for v in self.variables if not v.is_pointer]):
            return self.define()
        v = self.pick(variables)
        value = self.expression(v.dtype, v.shape, self.depth())
        if v.dtype != "int1" and self.chance(0.5):
            value = (
                f"{v.name} {self.pick('++-')} {value if self.chance(0.8) else self.operand(v.dtype, (), 0)}"
            )
        self.line(f"{v.name} = {value}")
        v.used = False

    def long_chain(self):
        """More ops than a back end will want in one loop."""
        self.define()
        v = self.variables[-1]
        with self.indented(f"for _ in tl.static_range({self.pick([20, 60])}):"):
            nonzero = f"{v.name}.to(tl.int1).to(tl.{v.dtype})"
            self.line(f"{v.name} = {self.variable(v.dtype, v.shape)} - {v.name} + {nonzero}")

    def define_offsets(self):
        """Indices in a variable, which loops and branches may go on to change."""
        size = self.pick(self.sizes)
        self.variables.append(Variable(f"v{next(self._names)}", "int32", (size,)))
        self.line(f"{self.variables[-1].name} = {self.index(size, False).removesuffix('.to(tl.int64)')}")

    def swap(self):
        for u, v in itertools.combinations(self.random.sample(self.variables, len(self.variables)), 2):
            if (u.dtype, u.shape, u.is_pointer, u.distinct) == (v.dtype, v.shape, v.is_pointer, v.distinct):
                u.used = v.used = False
                return self.line(f"{u.name}, {v.name} = {v.name}, {u.name}")
        self.update()

    def define_pointers(self):
        (dtype, shape), distinct = self.typical(), self.chance(0.7)
        variable = Variable(f"p{next(self._names)}", dtype, shape, True, None, distinct)
        self.line(f"{variable.name} = {self.pointers(dtype, shape, distinct)}")
        if mask := self.mask(shape):
            variable.mask = f"{variable.name}_mask"
            self.line(f"{variable.mask} = {mask}")
        self.variables.append(variable)

    def advance(self):
        pointers = [v for v in self.variables if v.is_pointer]
        if not pointers or self.chance(0.15):
            return self.line(f"y_{self.pick(self.dtypes)} += {self.scalar()}")
        self.move(self.pick(pointers))

    def move(self, v):
        step = self.weighted(
            {self.scalar(): 2, self.pick(self.sizes): 2, f"{self.scalar()} * {self.pick(self.sizes)}": 1}
        )
        if v.is_pointer and v.shape and not v.distinct and self.chance(0.3):
            step = along(self.index(v.shape[0], False), 0, v.shape)
        self.line(f"{v.name} {self.pick(['+=', '-='])} {step}")

    def _target(self):
        """A type and a shape to write, mostly those of a tile of pointers if there is one."""
        pointers = [(v.dtype, v.shape) for v in self.variables if v.is_pointer]
        return self.pick(pointers) if pointers and self.chance(0.6) else self.typical()

    def store(self):
        dtype, shape = self._target()
        pointers, mask = self.access(dtype, shape, distinct=True)
        value = self.expression(dtype, shape, self.depth())
        if shape and self.chance(0.04):
            return self.line(f"tl.store(value={value}, pointer={self.window(dtype, shape)})")
        if self.chance(0.25):  # in place, or nearly
            source = (
                pointers if self.chance(0.5) or str(2**15) in pointers else f"{pointers} + {self.scalar()}"
            )
            value = f"tl.load({source}, {mask}) + {value}"
        if shape and self.chance(0.25) and str(2**15) not in pointers:
            return self.twin_stores(dtype, shape, pointers, mask, value)
        self.line(f"tl.store({pointers}, {value}, {mask})")

    def twin_stores(self, dtype, shape, pointers, mask, value):
        """Two stores with no load between them, that lie apart, in each other's gaps, or on each other."""
        first, second = (f"v{next(self._names)}" for _ in range(2))
        moved = f"{pointers} + {self.pick([0, 1, 1, 3, shape[-1], -shape[-1], math.prod(shape) + 500])}"
        self.line(f"{first} = {value}")
        self.line(f"{second} = {self.pick([self.expression(dtype, shape, 1), f'tl.load({moved}, {mask})'])}")
        self.line(f"tl.store({pointers}, {second}, {mask})")
        self.line(f"tl.store({moved}, {first}, {mask})")

    def atomic(self):
        dtype, shape = self._target()
        if dtype[-2:] not in ("32", "64"):
            return self.store()
        name = self.pick(["add"] if dtype in FLOATS else ["add", "max", "min", "and", "or", "xor", "xchg"])
        distinct = name == "xchg" or self.chance(0.5)
        pointers, mask = self.access(dtype, shape, distinct)
        call = f"tl.atomic_{name}({pointers}, {self.expression(dtype, shape, 1)}, {mask})"
        if not distinct:
            return self.line(call)
        self.variables.append(Variable(f"v{next(self._names)}", dtype, shape))
        self.line(f"{self.variables[-1].name} = {call}")

    @contextlib.contextmanager
    def indented(self, header, index=None):
        self.line(header)
        variables, scalars = len(self.variables), len(self.scalars)
        self.scalars += [index] if index else []
        self.nesting, self.loops = self.nesting + 1, self.loops + bool(index)
        yield
        self.publish(self.variables[variables:])
        self.nesting, self.loops = self.nesting - 1, self.loops - bool(index)
        del self.variables[variables:], self.scalars[scalars:]

    def condition(self):
        simple = f"{self.scalars[-1]} {self.pick(['<', '>', '==', '!='])} {self.pick([0, 1, 2])}"
        return simple if self.chance(0.7) else self.expression("int1", (), 2)

    def counting(self):
        index = f"i{next(self._names)}"
        bounds = self.pick(["2", "3", "0, m, 2", "pid, 3", "3, -1, -2", "m, 0, -one - 2", "pid", "one"])
        return self.indented(f"for {index} in range({bounds}):", index)

    def for_loop(self):
        with self.counting():
            self.statements(self.random.randint(1, 4))

    def product_loop(self):
        """A sum of products, whose operands may come from before the loop."""
        rows, inner, columns = (min(self.pick(self.sizes), 64) for _ in range(3))
        operand, total = self.pick(
            [("int8", "int32"), *((name, "float32") for name in FLOATS[-2:] + FLOATS[:1])]
        )
        lhs, rhs, acc = (f"v{next(self._names)}" for _ in range(3))
        tiles = {
            lhs: (operand, (rows, inner)),
            rhs: (operand, (inner, columns)),
            acc: (total, (rows, columns)),
        }
        for name, (dtype, shape) in tiles.items():
            self.line(f"{name} = {self.expression(dtype, shape, self.pick([0, 1]))}")
            self.variables.append(accumulator := Variable(name, dtype, shape, used=True))
        with self.counting():
            self.statements(self.pick([0, 1, 2]))
            x, y = (name if self.chance(0.6) else self.expression(*tiles[name], 1) for name in (lhs, rhs))
            product = self.pick(
                [f"tl.dot({x}, {y}, {acc}, out_dtype=tl.{total})", f"{acc} + tl.dot({x}, {y})"]
            )
            self.line(f"{acc} = {product}")
        accumulator.used = False

    def summing_loop(self):
        """A tile that starts the same everywhere, and takes in rows whose length changes."""
        (dtype, shape), name = self.typical(), f"v{next(self._names)}"
        if not shape:
            return self.define()
        self.line(f"{name} = tl.full({shape}, {self.pick([0, 1])}, tl.{dtype})")
        self.variables.append(total := Variable(name, dtype, shape, used=True))
        with self.counting():
            limit = f"{self.limit(shape[-1])} {self.pick('+-')} {self.scalars[-1]} * {self.pick([0, 1, 9])}"
            mask = along(f"(tl.arange(0, {shape[-1]}) < {limit})", len(shape) - 1, shape)
            self.line(f"{name} += tl.load({self.pointers(dtype, shape, False)}, {mask}, {self.pick([0, 2])})")
            self.statements(self.pick([0, 0, 1]))
        total.used = False
        if self.chance(0.5):
            axis = self.random.randrange(len(shape))
            self.variables[-1] = Variable(f"{name}_sum", dtype, shape[:axis] + shape[axis + 1 :])
            self.line(f"{name}_sum = tl.sum({name}, {axis}).to(tl.{dtype})")

    def walking_loop(self):
        """Offsets or pointers that move in each trip, as those of a matrix product do."""
        self.pick([self.define_offsets, self.define_pointers])()
        v = self.variables[-1]
        dtype = v.dtype if v.is_pointer else self.pick(self.dtypes)
        pointers, total = v.name if v.is_pointer else f"x_{dtype} + {v.name}", f"v{next(self._names)}"
        self.line(f"{total} = tl.full({v.shape}, 0, tl.{dtype})")
        with self.counting():
            self.line(f"{total} += tl.load({pointers}, {v.mask or self.mask(v.shape)})")
            self.statements(self.pick([0, 0, 1]))
            self.move(v)
        self.variables.append(Variable(total, dtype, v.shape))

    def while_loop(self):
        index = f"i{next(self._names)}"
        self.line(f"{index} = pid")
        also = f" & {self.expression('int1', (), 2)}" if self.chance(0.3) else ""
        with self.indented(f"while ({index} < 3){also}:", index):
            self.line(f"{index} += 1")
            self.statements(self.random.randint(1, 3))

    def branch(self):
        for header in [f"if {self.condition()}:", "else:"][: self.pick([1, 2])]:
            with self.indented(header):
                self.statements(self.random.randint(1, 2))

    def leave(self):
        with self.indented(f"if {self.condition()}:"):
            self.line(self.pick(["break", "continue", "return"]) if self.loops else "return")

    def publish(self, variables):
        """Store what nothing has used, each at a place of its own."""
        for v in variables:
            if v.is_pointer or (v.used and self.chance(0.8)) or self._published + math.prod(v.shape) > 16000:
                continue
            dtype = v.dtype if v.dtype in self.dtypes else self.dtypes[0]
            rows = (along(f"tl.arange(0, {size})", axis, v.shape) for axis, size in enumerate(v.shape))
            terms = "".join(f" + {row} * {math.prod(v.shape[axis + 1 :])}" for axis, row in enumerate(rows))
            target = f"out_{dtype} + (pid * 16000 + {self._published - 16000}){terms}"
            mask = self.mask(v.shape) if self.chance(0.3) else None
            self.line(f"tl.store({target}, {cast(v.name, v.dtype, dtype)}{f', {mask}' if mask else ''})")
            self._published += math.prod(v.shape)


def generate(seed, aliasing=True, style=Statements):
    """A kernel that compiles. It may leave its buffers or have no single right answer: see `oracle`."""
    writer = style(seed)
    writer.body()
    writer.publish(writer.variables)
    arguments = writer.arguments if aliasing else dict(map(_unshared, writer.arguments.items()))
    return Case(seed, "\n".join(writer.lines), arguments, writer.programs or writer.pick([1, 2, 3]))


def _unshared(argument):
    name, value = argument
    is_alias = name.startswith("y_") and value.buffer % 3 == 0
    return name, dataclasses.replace(value, buffer=value.buffer + 1) if is_alias else value
