"""The generator's first layer: random choices, scalars, indices, masks and addresses, as source text."""

import math
import random

from .cases import REACH, Pointer

SIZES = [1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 16, 17, 24, 32, 32, 33, 48, 64, 65, 100, 128, 130, 256, 1000]
MAX_ELEMENTS = 4200
FLOATS = ["float32"] * 6 + ["float64", "float16", "bfloat16"]
INTEGERS = ["int32"] * 4 + ["int64", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64"]


def along(row, axis, shape):
    """Stand a 1-d expression along one axis."""
    subscript = ", ".join(":" if k == axis else "None" for k in range(len(shape)))
    return row if len(shape) == 1 else f"{row}[{subscript}]"


class Accesses:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.sizes = [self.pick(SIZES), self.pick(SIZES[:18]), self.pick(SIZES[:12])]
        self.dtypes = list(
            dict.fromkeys([self.pick(FLOATS), self.pick(INTEGERS), self.pick(FLOATS + INTEGERS)])
        )
        # Tiles of one size and type, accessed plainly, are the ones that fuse, overlap and share buffers.
        self.sizes, self.dtypes = self.sizes[: self.pick([1, 2, 3])], self.dtypes[: self.pick([1, 2, 3])]
        self.plain = self.pick([1, 1, 4, 20])
        self.spaced = self.pick([1, 1, 6 * self.plain])
        #: Small i32 scalars that are in scope.
        self.scalars = ["pid", "m", "one"]
        self.arguments = {"one": 1, "m": self.pick([2, 3, 5, 8]), "big": 2**31 - self.pick([1, 3, 9, 40])}
        for size in self.sizes:
            limits = [size, size, size - 1, size + 3, size // 2, 0, 1, *(self.random.randint(1, size),) * 5]
            self.arguments[f"n{size}"] = self.pick(limits)
        for k, dtype in enumerate(self.dtypes):
            alias = Pointer(dtype, 3 * k, self.pick([0, 0, 1, -1, 3, -8, 16, self.sizes[0], -self.sizes[0]]))
            self.arguments[f"x_{dtype}"] = Pointer(dtype, 3 * k)
            self.arguments[f"y_{dtype}"] = alias if self.chance(0.6) else Pointer(dtype, 3 * k + 1)
            self.arguments[f"out_{dtype}"] = Pointer(dtype, 3 * k + 2)

    def chance(self, probability):
        return self.random.random() < probability

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def shape(self):
        while True:
            shape = tuple(self.pick(self.sizes) for _ in range(self.weighted({0: 1, 1: 6, 2: 8, 3: 2})))
            if math.prod(shape) <= MAX_ELEMENTS:
                return shape

    def scalar(self):
        return self.weighted(
            {self.pick(self.scalars): 3, self.scalars[-1]: 2, str(self.pick([1, 2, 3, -1, -5])): 1}
        )

    def limit(self, size):
        name = f"n{size}" if size in self.sizes else f"n{self.pick(self.sizes)}"
        return self.weighted(
            {name: 12 * self.plain, f"({name} - {self.scalar()})": 2, str(max(size - 1, 1)): 1, "m": 1}
        )

    def ramp(self, size):
        """`arange`, perhaps moved."""
        row = f"tl.arange(0, {size})"
        return self.weighted(
            {
                row: 8 * self.plain,
                f"({row} + {self.scalar()})": 2,
                f"({self.scalars[-1]} * {size} + {row})": 1,
            }
        )

    def index(self, size, distinct):
        """A row of small integers."""
        row, limit = self.ramp(size), self.limit(size)
        period = self.pick([16, 24, 40, "(m * 9)"])
        looked_up = f"tl.load(x_{self.dtypes[0]} + {row}).to(tl.int32)"
        spread = {
            row: 20 * self.plain,
            f"({size - 1} - {row})": 2,
            f"(-{row})": 1,
            f"({row} << 1)": 1,
            f"{row}.to(tl.int64)": 2,
            f"(({row} + big) - big)": 1,
            f"tl.flip({row}, 0)": 1,
            f"(({row} * {size + 1} + m * 300) % {size})": 1,
            f"(({row} + 300 * {size}) % {size})": 1,
            f"({row} // {period} * ({period} + 3) + {row} % {period})": 2,
            f"tl.cumsum({looked_up} % 2 + 2, 0)": 1 + self.plain / 4,
        }
        if size <= 32:
            spread[f"({row} + 120).to(tl.int8).to(tl.int32)"] = 0.5
            spread[f"({row} - 3).to(tl.uint8).to(tl.int32)"] = 0.5
        repeating = {
            f"({row} % {limit})": 4,
            f"({row} // m)": 1,
            f"({row} {self.pick(['%', '//'])} {period})": 3,
            f"(({row} + big) % {period})": 1,
            f"({looked_up} & 7)": 1 + self.plain / 4,
            f"(({row} - m) % {limit})": 1,
            f"({row} & 5)": 1,
            f"tl.minimum({row}, {limit})": 1,
            f"tl.maximum({row}, m)": 1,
            f"tl.where({row} < {limit}, {row}, 0)": 1,
            f"({row} * 0)": 1,
        }
        return self.weighted(spread if distinct else spread | repeating)

    def bound(self, size):
        """A row of conditions."""
        row, limit, scalar = self.ramp(size), self.limit(size), self.scalar()
        return self.weighted(
            {
                f"(tl.arange(0, {size}) < {limit})": 20 * self.plain,
                f"({row} < {limit})": 5,
                f"({limit} > {row})": 1,
                f"({row} >= {scalar})": 3 * self.plain,
                f"({row} <= {limit})": 1,
                f"({limit} - {row} > {scalar})": 1,
                f"({row} * {self.pick([2, 3, -2, 'm'])} < {limit})": 1,
                f"({row} % m != 0)": 1,
                f"({row} + big > 0)": 1,
                f"(({row} - m).to(tl.uint32) < {limit})": 1,
                f"({row}.to(tl.int64) < {limit})": 1,
                f"(~({row} < {limit}))": 1,
                f"({row} % m < 2)": 1,
                f"(({row} > {scalar}) & ({row} < {limit}))": 2 * self.plain,
                f"(({row} < m) | ({row} > {limit}))": 1,
            }
        )

    def mask(self, shape):
        """Conditions that broadcast to `shape`, or None."""
        terms = [
            along(self.bound(size), axis, shape)
            for axis, size in enumerate(shape)
            if self.chance(0.9 if self.plain > 4 else 0.65)
        ]
        if len(shape) > 1 and self.chance(0.1):
            rows, columns = (along(self.ramp(shape[k]), k, shape) for k in (0, len(shape) - 1))
            terms.append(f"({rows} {self.pick(['>=', '<', '!='])} {columns})")
        if self.chance(0.1):
            terms.append(f"({self.pick(self.scalars)} {self.pick(['<', '>'])} {self.scalar()})")
        return f"({' & '.join(terms)})" if terms else None

    def base(self, dtype):
        """An argument, which for integers may be one of another width."""
        integers = [other for other in self.dtypes if other in INTEGERS]
        source = self.pick(integers) if dtype in integers and self.chance(0.2) else dtype
        return f"{self.pick('xy')}_{source}" + f".to(tl.pointer_type(tl.{dtype}))" * (source != dtype)

    def pointers(self, dtype, shape, distinct):
        """A tile of addresses, which mostly differ from each other if they should be `distinct`."""
        terms, stride = [], self.weighted({1: 12 * self.plain, 2: self.spaced, -1: self.spaced})
        order = (
            self.random.sample(range(len(shape)), len(shape))
            if self.chance(0.25)
            else range(len(shape))[::-1]
        )
        for axis in order:
            plain = distinct and len(shape) > 1 and self.chance(0.8)
            row = self.ramp(shape[axis]) if plain else self.index(shape[axis], distinct)
            factor = self.weighted({f" * {stride}" * (stride != 1): 3, f" * (one * {stride})": 1})
            row = row if factor else row.removesuffix(".to(tl.int32)")
            terms.insert(0, along(row, axis, shape) + factor)
            distant = {shape[axis] + 520: 2 * (len(shape) == 2 and max(shape) >= 64 and min(shape) <= 48)}
            stride *= self.weighted(
                {shape[axis]: 6, shape[axis] + 3: 2, -shape[axis]: 1, 1: not distinct} | distant
            )
        if self.chance(0.35):
            terms.insert(
                self.pick([0, len(terms)]), f"{self.pick(self.scalars)} * {self.pick([1, 1, self.sizes[0]])}"
            )
        offset = " + ".join(terms) or "0"
        return f"({self.base(dtype)} + {offset if self.chance(0.6) else f'({offset})'})"

    def rearranged(self, dtype, shape, distinct):
        """Addresses that have been through an op other than addition."""
        first, second = (self.pointers(dtype, shape, distinct) for _ in range(2))
        condition = f"{self.pick(self.scalars)} > 1" if distinct else self.mask(shape) or "m > 2"
        backwards = self.pointers(dtype, shape[::-1], distinct)
        options = [f"tl.where({condition}, {first}, {second})", f"tl.flip({first}, 0)"]
        options += [f"tl.permute({backwards}, {tuple(range(len(shape)))[::-1]})"]
        options += [f"tl.reshape({self.pointers(dtype, (math.prod(shape),), distinct)}, {shape})"]
        options += [f"{first}.to(tl.int64).to(tl.pointer_type(tl.{dtype}))"]
        return self.pick(options)

    def window(self, dtype, shape):
        """A block pointer, and the axes to check."""
        order = self.random.sample(range(len(shape)), len(shape))
        strides = [math.prod(shape[k] + 1 for k in order[: order.index(axis)]) for axis in range(len(shape))]
        limits, offsets = (
            [self.limit(size) for size in shape],
            [self.pick(["0", self.scalar()]) for _ in shape],
        )
        lists = ", ".join(
            f"[{', '.join(map(str, items))}]" for items in (limits, strides, offsets, shape, order)
        )
        return f"tl.make_block_ptr({self.base(dtype)}, {lists}), boundary_check={tuple(sorted(order))}"

    def hazardous(self, dtype, shape):
        """Addresses that would crash in the lanes that their mask turns off, and that mask."""
        rows = [along(f"tl.arange(0, {size})", axis, shape) for axis, size in enumerate(shape)]
        last, limit = rows[-1], self.limit(shape[-1])
        outer = "".join(
            f" - {row} * {math.prod(shape[axis + 1 :]) + 8}" for axis, row in enumerate(rows[:-1])
        )
        offset, mask = self.weighted(
            {
                (f"({REACH} - {limit}) + {last}", f"({last} < {limit})"): 4,
                (f"(({last} + big).to(tl.int64) - big)", f"({last} + big > 0)"): 1,
                (f"{last} * big", f"({last} < one)"): 1,
            }
        )
        return f"(x_{dtype} + {offset}{outer})", mask
