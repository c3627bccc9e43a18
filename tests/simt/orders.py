"""Random kernels whose result depends on the order of their accesses, through arguments that may overlap."""

import random

import numpy as np

_ROOM = 1 << 13


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.size = self.pick([16, 256, 256, 1024])
        self.lines = [f"i = tl.arange(0, {self.size})", "total, walk = i, 0"]
        self.depth, self.index = 0, None
        self.names = self.pick(["A", "AB", "ABC", "ABC"])

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def base(self, name=None):
        """A scalar pointer, which within a loop mostly moves."""
        moves = ["0", "16", "1"]
        if k := self.index:
            steps = [f"{k} * {step}" for step in (self.size, self.size, "stride", 16, -self.size)]
            moves = ["0", "walk", f"{k} // 2 * {self.size}", f"({k} * 3) % n * {self.size}", *steps]
        return f"{name or self.pick(self.names)} + {_ROOM // 2} + {self.pick(moves)}"

    def pointers(self, name=None):
        return f"{self.base(name)} + {self.pick(['i', 'i', f'({self.size - 1} - i)', '(i ^ 5)'])}"

    def load(self, name=None):
        self.line(f"total = total * 3 + tl.load({self.pick([self.pointers] * 4 + [self.base])(name)})")

    def store(self, name=None):
        self.line(f"tl.store({self.pointers(name)}, total + {len(self.lines)})")

    def update(self):
        """In place. Where two elements have one address, both store the same."""
        repeating = f"{self.base()} + i % {self.size // 2}"
        p = f"p{len(self.lines)}"
        self.line(f"{p} = {self.pick([self.pointers(), self.pointers(), repeating])}")
        self.line(f"tl.store({p}, tl.load({p}) * 2 + 1)")

    def atomic(self):
        name = self.pick(["add", "xchg", "xor"])
        self.line(f"tl.atomic_{name}({self.pointers()}, total + {len(self.lines)}, sem='relaxed')")

    def signal(self):
        self.line(f"tl.atomic_add(Flag, 1, sem='{self.pick(['acquire', 'release'])}')")

    def shuffle(self):
        self.line(self.pick(["total += tl.sum(total)", "total = tl.flip(total, 0)"]))

    def branch(self):
        for header in [f"if {self.index or 'n'} % 2 == {self.pick([0, 1])}:", "else:"][: self.pick([1, 2])]:
            self.nested(header, self.index, lambda: self.statements(1))

    def loop(self):
        k = f"k{len(self.lines)}"
        if self.random.random() < 0.2:
            self.line(f"{k} = 0")
            test = self.pick(["", f" + (tl.load({self.base()}) & 0 * n)"])
            return self.nested(f"while {k} < n{test}:", k, self.body, f"{k} += 1")
        bounds = self.pick(["n", "n", "n - 1, -1, -1", "n - 3"])
        hints = self.pick(["", "", ", num_stages=2", ", num_stages=3"])
        self.nested(
            f"for {k} in tl.range({bounds}{hints}):",
            k,
            self.pick([self.body, self.body, self.stream, self.stream, self.load, self.store]),
        )

    def sweep(self):
        """Read ahead through an argument, and then overwrite it."""
        k, name = f"k{len(self.lines)}", self.pick(self.names)
        self.nested(f"for {k} in tl.range(n, num_stages=3):", k, lambda: self.load(name))
        self.store(name)

    def body(self):
        self.statements(self.random.randint(1, 3))
        self.line(self.pick([f"walk = walk + {self.size // 4}", "if walk < 40: walk += 16", "pass"]))

    def stream(self):
        """From one argument to another."""
        for statement, name in self.random.sample([(self.load, "A"), (self.store, "B")], 2):
            statement(name)
            if self.random.random() < 0.15:
                self.signal()

    def nested(self, header, index, fill, *last):
        self.line(header)
        outer, self.index, self.depth = self.index, index, self.depth + 1
        fill()
        for line in last:
            self.line(line)
        self.index, self.depth = outer, self.depth - 1

    def statements(self, count):
        choices = [self.load, self.store] * 3 + [self.update, self.atomic, self.signal, self.shuffle]
        choices += [self.branch, self.sweep, *[self.loop] * (5 - 4 * self.depth)] if self.depth < 2 else []
        for _ in range(count):
            self.pick(choices)()


def generate(seed):
    """The body of a kernel, its arguments, and its `num_stages`."""
    writer = _Writer(seed)
    writer.statements(writer.random.randint(1, 4))
    writer.line("tl.store(Out + i, total)")
    memory = np.random.default_rng(seed).integers(-99, 100, 7 * _ROOM).astype(np.int32)
    starts = [2 * _ROOM * k for k in range(3)]
    if writer.random.random() < 0.6:
        starts = [writer.pick([0, 0, 4, 1, writer.size, 2 * writer.size - 4]) for _ in starts]
    arguments = {name: memory[start : start + 2 * _ROOM] for name, start in zip("ABC", starts, strict=True)}
    arguments |= {"Out": np.zeros(writer.size, np.int32), "Flag": np.zeros(1, np.int32)}
    arguments |= {"n": 3, "stride": writer.pick([0, 16, writer.size, -writer.size])}
    return "\n".join(writer.lines), arguments, 1
