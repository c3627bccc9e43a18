"""Random kernels that push tiles through every op that moves elements between threads."""

import math
import random

import numpy as np
import terrazzo
import terrazzo.language as tl

_ROOM = 1 << 13


@terrazzo.jit
def compose(a, x, b, y):
    """Associative, but not commutative."""
    return a * b, x * b + y


@terrazzo.jit
def sum_and_least(a, x, b, y):
    return a + b, tl.minimum(x, y)


NAMES = {"compose": compose, "sum_and_least": sum_and_least}


class Chain:
    """`x` is always a tile of integers, so that every result is exact."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.dtype = pick.choice(["int8", "int16", "int32", "int32", "int64"])
        self.sizes = pick.choice([[1, 2, 4, 8, 16, 32, 64], [16, 32, 64], [1, 2, 3, 5, 8, 12, 16, 24, 32]])
        self.shape = self._shape(pick.choice([1, 2, 2, 2, 3]))
        self.lines = [f"x = {self._load(self.shape)}"]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(pick.randint(1, 5)):
            pick.choice(steps)()
        self.lines.append(f"tl.store(Out + {self._offsets(self.shape)}, x)")
        self.code = "\n".join(self.lines)
        data = np.random.default_rng(seed).integers(-9, 10, _ROOM).astype(self.dtype)
        self.arguments = {"In": data, "Out": np.zeros_like(data), "n": 3}

    def _shape(self, rank):
        while math.prod(shape := [self.random.choice(self.sizes) for _ in range(rank)]) > _ROOM // 2:
            pass
        return shape

    def _offsets(self, shape):
        """Dense, with the axes in any order."""
        order = self.random.sample(range(len(shape)), len(shape))
        terms = [str(self.random.choice([0, 0, 16, 3]))]
        for k, axis in enumerate(order):
            upright = [size if other == axis else 1 for other, size in enumerate(shape)]
            stride = math.prod(shape[other] for other in order[:k])
            terms.append(f"tl.arange(0, {shape[axis]}).reshape({upright}) * {stride}")
        return " + ".join(terms)

    def _load(self, shape):
        return f"tl.load(In + ({self._offsets(shape)}))"

    def _set(self, expression):
        self.lines.append(f"x = ({expression}).to(tl.{self.dtype})")

    def _pair(self, expression):
        names = f"u{len(self.lines)}", f"v{len(self.lines)}"
        self.lines.append(f"{', '.join(names)} = {expression}")
        return names

    def _axis(self):
        return self.random.randrange(len(self.shape))

    def step_combine(self):
        shape = [self.random.choice([size, size, 1]) for size in self.shape]
        self._set(f"x * 3 + {self._load(shape)}")

    def step_permute(self):
        order = self.random.sample(range(len(self.shape)), len(self.shape))
        self.shape = [self.shape[axis] for axis in order]
        self._set(f"tl.permute(x, {order})")

    def step_reshape(self):
        size = math.prod(self.shape)
        first = self.random.choice([d for d in range(1, size + 1) if size % d == 0])
        self.shape = [first, size // first]
        self._set(f"x.reshape({self.shape})")

    def step_reduce(self):
        function, axis = self.random.choice(["sum", "max", "xor_sum", "argmin"]), self._axis()
        if self.random.random() < 0.5:
            self._set(f"x - tl.{function}(x, {axis}, keep_dims=True)")
        else:
            u, v = self._pair(f"tl.reduce((x, x + 1), {axis}, sum_and_least, keep_dims=True)")
            self._set(f"{u} + {v}")
            self.shape[axis] = 1

    def step_scan(self):
        reverse = self.random.random() < 0.3
        self._set(f"tl.associative_scan((x | 1, x), {self._axis()}, compose, reverse={reverse})[1]")

    def step_flip(self):
        self._set(f"tl.flip(x, {self._axis()})")

    def step_join(self):
        if math.prod(self.shape) <= _ROOM // 4:
            axis = self._axis()
            self._set(f"tl.cat(x, {self._load(self.shape)}, dim={axis})")
            self.shape[axis] *= 2

    def step_split(self):
        if self.shape[-1] % 2 == 0:
            self.shape[-1] //= 2
            pairs = f"x.reshape({[*self.shape, 2]})"
            if self.random.random() < 0.5:
                pairs = f"x.reshape({[2, math.prod(self.shape)]}).T.reshape({[*self.shape, 2]})"
            u, v = self._pair(f"tl.split({pairs})")
            self._set(f"{u} - 2 * {v}")

    def step_gather(self):
        axis, shape = self._axis(), list(self.shape)
        shape[axis] = self.random.choice([size for size in self.sizes if size <= shape[axis]] or [1])
        self._set(f"tl.gather(x, tl.abs({self._load(shape)}.to(tl.int32) * 7) % {self.shape[axis]}, {axis})")
        self.shape = shape

    def step_histogram(self):
        bins = self.random.choice(self.sizes)
        self._set(f"tl.histogram(x.reshape([{math.prod(self.shape)}]).to(tl.int32), {bins})")
        self.shape = [bins]

    def step_dot(self):
        if len(self.shape) < 2:
            return
        *batch, m, k = self.shape
        n = self.random.choice(self.sizes)
        if math.prod(batch) * max(m, k) * n <= _ROOM // 2:
            dtype, precision = self.random.choice([("16", "ieee")] * 3 + [("32", "tf32"), ("32", "ieee")])
            operands = f"(x % 16).to(tl.float{dtype}), {self._load([*batch, k, n])}.to(tl.float{dtype})"
            self._set(f"tl.dot({operands}, input_precision='{precision}').to(tl.int32)")
            self.shape = [*batch, m, n]

    step_another_dot = step_dot

    def step_nest(self):
        shape, first = list(self.shape), len(self.lines)
        for _ in range(self.random.randint(1, 2)):
            self.random.choice([self.step_combine, self.step_scan, self.step_flip, self.step_reduce])()
            self._set(f"x.broadcast_to({shape})")
            self.shape = list(shape)
        header = self.random.choice(["for _ in range(n):", "if n > 1:", "if n > 5:"])
        self.lines[first:] = [header, *(f"    {line}" for line in self.lines[first:])]
