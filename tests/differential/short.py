"""Kernels on short rows under masks, in programs of few rows or many, with any strides."""

from .dealt import Dealt


class Short(Dealt):
    def body(self):
        self.weighted({self.rows: 5, self.windows: 1})()

    def rows(self):
        height, width = self.pick([1, 2, 2, 4, 8, 16, 32, 24]), self.pick([4, 8, 16, 16, 32, 64])
        self.programs, dtype = self.pick([1, 3, 9] if height > 8 else [3, 8, 19]), self.pick(self.dtypes)
        self.arguments |= {
            "width": self.pick([width, width - 1, width // 2 + 1, 1, 0]),
            "height": height * self.programs - self.pick([0, 0, 1, height + 1]),
            "step": self.pick([0, -1, 2, 1]),
        }
        self.line(f"r = pid * {height} + tl.arange(0, {height})[:, None]")
        self.line(f"c = tl.arange(0, {width})[None, :]")
        columns = self.pick(["c < width", "c < width", f"c < {width - 3}", "(c >= m) & (c < width)"])
        self.line(f"live = ({columns}){self.pick(['', ' & (r < height)', ' & (r < height)'])}")
        self.line(f"value = {self.row_load(dtype)} + {self.row_load(dtype)}")
        for _ in range(self.pick([0, 1, 2])):
            self.line(self.pick([
                "value -= tl.sum(value, 1)[:, None] % 5",
                "value += tl.max(tl.where(live, value, -9), 1)[:, None]",
                "value = tl.cumsum(value, 1) % 7",
                "value += (c * r - 9) // step + (c - r) % width",
                f"for i in range(m): value += {self.row_load(dtype)}",
            ]))  # fmt: skip
        # Programs of few rows may run in step, so none writes what another reads.
        buffer = self.pick(["out", "x" if height > 8 else "out"])
        target = f"{buffer}_{dtype} + r * {2 * width + self.pick([0, 4])}"
        for line in self.pick([
            [f"tl.store({target} + c, value, live)"],
            [f"tl.store({target} + c, value)"],
            [f"tl.store({target} + 2 * c, value, live)", f"tl.store({target} + 2 * c + 1, -value, live)"],
            [],
        ]):  # fmt: skip
            self.line(line)
        self.line(f"tl.store(out_{dtype} - 900 + r, tl.sum(value, 1)[:, None], r < height)")

    def row_load(self, dtype):
        columns = self.pick(["c", "c", "c", "c * step", "c * 2"])
        pointers = f"{self.pick('xy')}_{dtype} + (r * {self.pick(['width', 70, 0])} + {columns})"
        if self.chance(0.15):  # every index wraps round, so that none is where its terms' sum would be
            pointers = f"{self.pick('xy')}_{dtype} + (c + r + big + big + 99)"
        return f"tl.load({pointers}, live, {self.pick([0, 1])}).to(tl.int32) % 4"

    def windows(self):
        """Addresses of many terms, each of which comes round in its own period."""
        live, dtype = self.flat_index(), self.pick(self.dtypes)
        terms = [
            f"(row + {n} * plane + k // {n * 32}) % {n + 2} * {n * 37}" for n in range(1, self.pick([3, 5]))
        ]
        self.line(f"value = tl.load(x_{dtype} + (column + {' + '.join(terms)}), {live})")
        self.line(f"tl.store({self.pick(['out', 'x'])}_{dtype} + i, value, {live})")
