"""Kernels in the style of those that are tuned for a GPU: padded products, column-major tiles, row loops."""

from .accesses import FLOATS, along
from .expressions import Variable
from .kernels import Statements


class Tiled(Statements):
    def __init__(self, seed):
        super().__init__(seed)
        self.sizes = [
            self.pick([4, 8, 16, 16, 20, 32, 48, 64]),
            self.pick([16, 32, 64]),
            self.pick([2, 12, 16, 32, 80]),
        ]
        self._shapes = [tuple(self.sizes[:2]), tuple(self.sizes[1::-1])]
        self.plain, self.spaced = self.pick([4, 20, 100]), 1
        for size in self.sizes:
            self.arguments[f"n{size}"] = self.pick(
                [size] * 4 + [1, 3, size + 2, self.random.randint(0, size)]
            )

    def body(self):
        if self.chance(0.15):
            return self.narrow_programs()
        for _ in range(self.pick([1, 1, 2])):
            self.weighted({self.padded_product: 3, self.row_loop: 2, self.scattered_sums: 1})()
            self.statements(self.pick([0, 0, 1]))

    def matrix(self, dtype, shape, major=None, shift="0"):
        """The pointers of a row-major or column-major tile, whose rows may wrap, or be looked up."""
        major = self.pick([0, 0, 1]) if major is None else major
        lines, line = (f"tl.arange(0, {shape[axis]})" for axis in (major, 1 - major))
        looked_up = f"(tl.load(x_{self.dtypes[0]} + {lines}).to(tl.int32) & 15)"
        lines = self.weighted({lines: 8, f"({lines} % (n{shape[major]} + 1))": 1, looked_up: shift != "0"})
        pitch = f"{self.pick(['', 'one * ', 'one * -'])}{shape[1 - major] + self.pick([0, 0, 16, 3])}"
        offsets = f"{along(lines, major, shape)} * {pitch} + {along(line, 1 - major, shape)}"
        return f"({self.pick('xy')}_{dtype} + ({shift}) + {offsets})"

    def loaded(self, shape, dtype, shift="0", padded_axis=None):
        stored = dtype if dtype in self.dtypes else self.pick(self.dtypes)
        mask = self.mask(shape) if self.chance(0.4) else None
        if padded_axis is not None:
            mask = along(
                f"(tl.arange(0, {shape[padded_axis]}) < m + {self.pick([0, 0, 5])})", padded_axis, shape
            )
        options = f", {mask}, {self.pick([0, 0, 1])}" if mask else ""
        return f"tl.load({self.matrix(stored, shape, shift=shift)}{options}).to(tl.{dtype})"

    def name(self, text, dtype, shape):
        self.variables.append(Variable(f"v{next(self._names)}", dtype, shape, used=True))
        self.line(f"{self.variables[-1].name} = {text}")
        return self.variables[-1].name

    def write(self, value, shape):
        """To memory that the loads, and the other programs, may touch too."""
        dtype, mask = self.pick(self.dtypes), self.mask(shape)
        if self.chance(0.3):
            live = f"(tl.load(x_{dtype} + tl.arange(0, {shape[0]})) > {self.pick([0, 2, 3])})[:, None]"
            mask = f"{live} & {mask}" if mask else live
        pointers = self.matrix(dtype, shape).replace(" % (n", " + (n")
        write = "atomic_add" if dtype == "float32" and self.chance(0.2) else "store"
        self.line(f"tl.{write}({pointers}, ({value}).to(tl.{dtype}), {mask})")

    def padded_product(self):
        rows, columns, inner = self.sizes if self.chance(0.7) else self.random.sample(self.sizes, 3)
        operand = self.pick([*(dtype for dtype in self.dtypes if dtype in FLOATS), "bfloat16", "int8"])
        total = {"int8": "int32", "float64": "float64"}.get(operand, "float32")
        shape, start = (rows, columns), self.pick([0, 1])
        acc = self.name(f"tl.full({shape}, {start}, tl.{total})", total, shape)
        with self.counting():
            shift = f"{self.scalars[-1]} * {self.pick([1, inner])}"
            axes = self.pick([(None, None), (None, None), (1, 0)])
            left, right = (
                self.name(self.loaded(each, operand, shift, axis), operand, each)
                for each, axis in zip(((rows, inner), (inner, columns)), axes, strict=True)
            )
            if self.chance(0.25):
                self.pick([self.store, lambda: self.write(acc, shape), self.update])()
            start = self.pick([acc, acc, f"{acc} * 2", f"{acc} - tl.max({acc}, 1)[:, None]"])
            self.line(f"{acc} = tl.dot({left}, {right}, {start}, out_dtype=tl.{total})")
        result = self.pick([acc, acc, f"{acc} + tl.sum({acc}, 0)[None, :]", self.expression(total, shape, 2)])
        if self.chance(0.2):
            return self.write(f"tl.trans({result})", shape[::-1])
        self.write(result, shape)

    def row_loop(self):
        """Sums over blocks of rows, as Inductor writes them."""
        dtype, shape = self.pick(["float32", "int32"]), self.pick(self._shapes)
        acc, index = (
            self.name(f"tl.full({shape}, {self.pick([0, 1])}, tl.{dtype})", dtype, shape),
            next(self._names),
        )
        with self.indented(
            f"for i{index} in range(0, {self.pick([1, 3, 'm'])}, {self.pick([1, 4])}):", f"i{index}"
        ):
            term = self.name(
                f"{self.loaded(shape, dtype, f'i{index}')} + {self.loaded(shape, dtype)}", dtype, shape
            )
            if self.chance(0.3):
                with self.indented(f"if i{index} == 0:"):
                    self.line(f"{term} = {term} * 2 - 1")
            new, fold = self.pick([(f"{acc} + {term}", "sum"), (f"tl.maximum({acc}, {term})", "max")])
            mask = self.mask(shape)
            self.line(f"{acc} = tl.where({mask}, {new}, {acc})" if mask else f"{acc} = {new}")
            if self.chance(0.2):
                self.write(term, shape)
        axis = self.pick([0, 1])
        if self.chance(0.7):
            self.variables.pop()
        folded = self.pick([f"tl.{fold}({acc}, {axis})"] * 3 + [f"tl.reduce({acc}, {axis}, larger)"])
        self.name(folded, dtype, shape[:axis] + shape[axis + 1 :])
        self.variables[-1].used = False

    def scattered_sums(self):
        dtype, shape = self.pick([dtype for dtype in self.dtypes if dtype in FLOATS]), self.pick(self._shapes)
        pointers = self.matrix(dtype, shape, shift=self.pick(["0", "0", "pid * 4", "m"]))
        call = f"tl.atomic_add({pointers}, {self.loaded(shape, dtype)}, {self.mask(shape)})"
        if self.chance(0.7):
            return self.line(call)
        self.name(call, dtype, shape)
        self.variables[-1].used = False

    def narrow_programs(self):
        """Each takes a few columns. What they read overlaps, and each writes only its own, maybe in place."""
        width, rows, dtype = self.pick([2, 3, 4, 8]), self.pick([4, 16, 33]), self.pick(self.dtypes)
        self.programs, period = self.pick([1, 3, 8, 13]), self.pick([None, None, 4, 6])
        number, shift = (f"pid % {period}", f"pid // {period} * 48") if period else ("pid", "0")
        self.scalars.remove("pid")
        self.line(f"x = {number} * {width} + tl.arange(0, {width})[:, None]")
        self.line(f"at = {shift} + x + tl.arange(0, {rows})[None, :] * 200")
        mask = self.pick([None, f"x < {self.pick([5, 16, 1000])}"])
        self.line(f"total = tl.full(({width}, {rows}), {self.pick([0, 1])}, tl.int32)")
        with self.indented(f"for i in range({self.pick([1, 2, 'm'])}):", "i"):
            self.line(f"total += tl.load(x_{dtype} + at + i * {self.pick([1, 3, 7])}, {mask}).to(tl.int32)")
            # Each of these tells one program from the next.
            spoilers = [
                "total += pid",
                "total -= tl.max(total, 0)[None, :]",
                f"total += tl.arange(0, {width})[:, None]",
            ]
            self.line(self.pick([*spoilers, *["total = tl.cumsum(total, 1) % 7", "total *= 2", "pass"] * 3]))
        self.line(f"old = tl.load(out_{dtype} + at, {mask})")
        self.line(f"tl.store(out_{dtype} + at, old + total.to(tl.{dtype}), {mask})")
        self.line(f"tl.store(out_{dtype} - 500 + {shift} + x, tl.sum(total, 1)[:, None], {mask})")
