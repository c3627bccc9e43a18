"""What is known of an integer or pointer tile: which elements are neighbours, equal, or aligned.

The facts are about the bits of the index, not about axes, so they pass through any reshape or permutation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

LARGEST = 1 << 30


def divisor_of(number: int) -> int:
    """The greatest power of two, up to `LARGEST`, that divides it."""
    return min(number & -number or LARGEST, LARGEST)


class Facts(NamedTuple):
    """Setting bit `k` of the index adds `steps[k]` to the element, in its type's wrapping arithmetic.

    None is an unknown step. Pointers count bytes. In `pid * 64 + arange(4)` the steps are (1, 2), and the
    divisor is 64.
    """

    steps: tuple[int | None, ...]
    #: A power of two that divides each element whose index has none of the bits with known steps.
    divisor: int = 1
    #: The index bits whose steps are wrong if a narrower integer wrapped. Good for a guess, not for a proof.
    doubtful: int = 0
    #: If set, every element is from zero to this.
    limit: int | None = None
    #: Stronger facts, which hold of an element unless a division in its formula has a negative dividend or
    #: a divisor of zero. A pass that uses them must test for that at run time: see `speculation`.
    speculative: Facts | None = None

    @property
    def natural(self) -> bool:
        """Whether no element can be negative, not even by overflow."""
        return self.limit is not None

    @property
    def certain(self) -> Facts:
        return self._replace(speculative=None) if self.speculative else self

    @property
    def usual(self) -> Facts:
        return self.speculative or self

    def forgetting(self, mask: int) -> Facts:
        """Without the steps of the index bits in `mask`."""
        if not mask:
            return self
        steps = tuple(None if mask >> k & 1 else step for k, step in enumerate(self.steps))
        return self._replace(steps=steps, divisor=self.alignment(~mask), doubtful=self.doubtful & ~mask)

    def proven(self) -> Facts:
        return self.forgetting(self.doubtful)

    def alignment(self, clear: int = 0) -> int:
        """What divides every element whose index has none of the bits `clear`."""
        steps = (step for k, step in enumerate(self.steps) if step and not clear >> k & 1)
        return min((self.divisor, *map(divisor_of, steps)))

    def bits_with(self, test: Callable[[int], object]) -> int:
        return sum(1 << k for k, step in enumerate(self.steps) if step is not None and test(step))

    def steps_of(self, mask: int) -> tuple[tuple[int, int], ...]:
        """The index bits in `mask` that move an element by a known distance, each with that."""
        return tuple((1 << k, step) for k, step in enumerate(self.steps) if step and mask >> k & 1)

    @property
    def constant_bits(self) -> int:
        return self.bits_with(lambda step: step == 0) & ~self.doubtful

    def block(self, most: int) -> tuple[int, int]:
        """A power of two up to `most`, and the index bits that move an element only within an aligned
        block of that many numbers. So those bits cause no carry, no wrap and no change of sign.

        For `pid * 64 + arange(32)`, `block(8)` is (8, 0b111): the three low bits stay within a block of 8.
        """
        size = min(self.divisor, most)
        while True:
            small = [step for step in self.steps if step and step % size]
            if sum(small) < size and all(step > 0 for step in small):
                return size, self.bits_with(lambda step: step == 0 or step in small)  # noqa: B023
            size //= 2

    def run(self, unit: int) -> list[int]:
        """The index bits whose steps are `unit`, twice that, and so on."""
        found: list[int] = []
        while unit << len(found) in self.steps:
            found.append(1 << self.steps.index(unit << len(found)))
        return found

    def are_distinct(self, bits: int) -> bool:
        """Whether no two elements are equal, in a type of so many bits."""
        reach = 0
        for step in sorted(abs(step or 0) for step in self.proven().steps):
            if step <= reach:
                return False
            reach += step
        return reach < 1 << bits
