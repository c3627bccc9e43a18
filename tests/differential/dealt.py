"""Kernels that deal out work by index arithmetic: loops of jobs, flat stencils, and scattered sums."""

from .kernels import Statements


class Dealt(Statements):
    def body(self):
        self.weighted({self.job_loop: 3, self.stencil: 4, self.scattered_sums: 1})()

    def job_loop(self):
        """Each trip takes a row. Rows may overlap each other, and what was loaded before the loop."""
        self.programs, dtype = self.pick([1, 1, 1, 2]), self.pick(self.dtypes)
        width, trips = self.pick([1, 4, 16, 40]), self.pick([100, 128, 131, 200])
        self.arguments |= {"trips": trips, "width": self.pick([width, width, width - 1, width + 2])}
        pitch = self.pick([width] * 4 + [width + 5, -width, width // 2, 0])
        self.line(f"j = tl.arange(0, {width})")
        self.line(f"gain = tl.load({self.pick('xy')}_{dtype} - {self.pick([0, 300, 300, 9000])} + j)")
        self.line(
            f"total = tl.full(({width},), {self.pick([0, 0, 2])}, tl.{self.pick(['float32', 'int32'])})"
        )
        self.line("count, offset = m, 0")
        self.line(f"target = {self.pick(['out', 'out', 'x', 'y'])}_{dtype}")
        rows = self.pick(
            ["pid * trips, pid * trips + trips", "pid, trips, tl.num_programs(0)", "pid, trips * 2, 2"]
        )
        with self.indented(f"for row in range({rows}):", "row"):
            at, mask = self.pick([f"row * {pitch} + j", "offset + j"]), self.pick([None, "j < width"])
            self.line(f"value = tl.load(x_{dtype} + {at}, {mask}).to(tl.int32) % 5")
            self.line(f"value += tl.load(y_{dtype} + {self.pick(['row', at, '7'])}).to(tl.int32) % 3")
            where = self.pick([f"target + {at}"] * 4 + ["target + j", f"target + {at} + value * 0 * one"])
            self.line(f"tl.store({where}, value + gain.to(tl.int32) % 3 - tl.sum(value) % 2, {mask})")
            self.line(self.pick(["total += value"] * 4 + ["total = total % 3 + value", "pass"]))
            self.line(self.pick(["count += 3", "count += tl.max(value)", "count += row", "pass"]))
            self.line(f"offset += {pitch}")
            if where == "target + j":
                self.line(f"target += {pitch}")
        self.line(f"tl.store(out_{dtype} - 9000 + pid * 50 + j, total + count + offset + tl.program_id(2))")

    def flat_index(self):
        """A block of indices, taken apart into a column, a row and a plane."""
        block, self.programs = self.pick([32, 64, 256, 200]), self.pick([1, 3])
        self.arguments |= {"period": self.pick([1, 3, 7, 28, 49, 96]), "count": self.pick([1000, 150, 37])}
        period = self.pick(["period", "period", 20, 56, 96])
        start = self.pick(["0"] * 5 + ["m", "-40", "big"])
        self.line(f"i = pid * {block} + tl.arange(0, {block}){self.pick(['', '', '[None, :]'])}")
        self.line(f"k = (i + {start}){self.pick(['', '', '.to(tl.int64)'])}")
        self.line(f"column, row, plane = k % {period}, k // {period} % 5, k // {period} // 5 % 3")
        return self.pick(["i < count", "i < count", "(i < count) & (i >= m)", "i == i"])

    def stencil(self):
        live, dtype, terms = self.flat_index(), self.pick(self.dtypes), []
        for _ in range(self.pick([1, 2, 4])):
            stride, shift = self.pick([1, 1, 2, 3, -1, 0]), self.pick([-1, 0, 1])
            edges = self.pick(
                ["", f" & (column + {shift} >= 0)", f" & (row > 0) & (column * 2 < 30 + {shift})"]
            )
            pointers = f"{self.pick('xy')}_{dtype} + (column * {stride} + {shift} + row * 211 + plane * 1500)"
            terms.append(f"tl.load({pointers}, ({live}){edges}, {self.pick([0, 1])}).to(tl.int32)")
        self.line(f"value = {' + '.join(terms)} + {self.pick(['0', 'column', 'row - plane'])}")
        at = self.pick(["i", "i", "i * 2", "(k % 20 * 40 + k // 20 % 40)"])
        self.line(f"tl.store({self.pick(['out', 'out', 'x'])}_{dtype} + {at}, value, {live})")
        if self.chance(0.4):  # a later nest reads the tile, beyond its mask too
            self.line(f"tl.store(out_{dtype} - 3000 + i, value - tl.sum(value) % 7)")

    def scattered_sums(self):
        live, dtype = self.flat_index(), self.pick(self.dtypes)
        looked_up = f"tl.load(y_{dtype} + i).to(tl.int32)"
        at = self.pick(["column // 2 + row * 9", f"{looked_up} % 4", f"{looked_up} % 3 * 1024", "i * 0"])
        kind = dtype if dtype in ("float32", "float64", "int32", "int64", "uint32") else None
        target = (
            f"{self.pick(['out', 'x'])}_{dtype}" if kind else f"out_{dtype}.to(tl.pointer_type(tl.int32))"
        )
        self.line(f"tl.atomic_add({target} + {at}, (column % 3).to(tl.{kind or 'int32'}), {live})")
