"""`tl.random`: counter-based random numbers from Philox (Salmon et al., 2011), with four words a counter."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from terrazzo.language import core, math
from terrazzo.language.builtins.core import ACTIVE, plain_builtin
from terrazzo.language.tile import tensor

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic

N_ROUNDS_DEFAULT = core.constexpr(10)

#: For each width of word: the two multipliers, and the two steps of the key.
_CONSTANTS = {
    32: ((0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)),
    64: ((0xD2E7470EE14C6C93, 0xCA5A826395121157), (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)),
}
#: Just under 2**-31 and 2**-63, so that the greatest integer still rounds to less than one.
_UNIT_SCALES = {32: 4.6566127342e-10, 64: 1.0842020432385337e-19}


def _word_bits(word: tensor) -> int:
    if not word.dtype.is_int() or word.dtype.int_bitwidth not in _CONSTANTS:
        raise TypeError(f"random numbers need 32-bit or 64-bit integers, not {word.dtype}")
    return word.dtype.int_bitwidth


@plain_builtin
def philox_impl(
    c0: Any,
    c1: Any,
    c2: Any,
    c3: Any,
    k0: Any,
    k1: Any,
    n_rounds: Any = N_ROUNDS_DEFAULT,
    _semantic: Semantic = ACTIVE,
) -> Any:
    """The Philox rounds on a counter of four unsigned words and a key of two."""
    multipliers, steps = _CONSTANTS[_word_bits(c0)]
    first, second = (core.full((), multiplier, c0.dtype) for multiplier in multipliers)
    for _ in range(operator.index(n_rounds)):
        c0, c1, c2, c3 = (
            math.umulhi(second, c2) ^ c1 ^ k0,
            core.mul(second, c2, sanitize_overflow=False),
            math.umulhi(first, c0) ^ c3 ^ k1,
            core.mul(first, c0, sanitize_overflow=False),
        )
        k0, k1 = (
            core.add(key, step, sanitize_overflow=False) for key, step in zip((k0, k1), steps, strict=True)
        )
    return c0, c1, c2, c3


@plain_builtin
def philox(
    seed: Any,
    c0: Any,
    c1: Any,
    c2: Any,
    c3: Any,
    n_rounds: Any = N_ROUNDS_DEFAULT,
    _semantic: Semantic = ACTIVE,
) -> Any:
    """Four random words for a seed of up to 64 bits and a counter of four words."""
    seed, *counter = map(core.to_tensor, (seed, c0, c1, c2, c3))
    if not seed.dtype.is_int():
        raise TypeError(f"the seed must be an integer, not {seed.dtype}")
    seed = seed.to(core.uint64)
    word = core.get_int_dtype(_word_bits(counter[0]), signed=False)
    upper = seed >> 32 if word == core.uint32 else core.full((), 0, word)
    w0, w1, w2, w3 = (part.to(word, bitcast=True) for part in counter)
    return philox_impl(w0, w1, w2, w3, seed.to(word), upper.to(word), n_rounds)


@plain_builtin
def randint4x(seed: Any, offset: Any, n_rounds: Any = N_ROUNDS_DEFAULT, _semantic: Semantic = ACTIVE) -> Any:
    """Four tiles of random uint32, one element for each offset."""
    offset = core.to_tensor(offset)
    low = offset.to(core.uint32)
    zero = core.full(low.shape, 0, core.uint32)
    high = (offset >> 32).to(core.uint32) if offset.dtype.primitive_bitwidth > 32 else zero
    return philox(seed, low, high, zero, zero, n_rounds)


@plain_builtin
def randint(seed: Any, offset: Any, n_rounds: Any = N_ROUNDS_DEFAULT, _semantic: Semantic = ACTIVE) -> tensor:
    """A random uint32 for each offset."""
    return randint4x(seed, offset, n_rounds)[0]


@plain_builtin
def uint_to_uniform_float(x: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """Map random words to float32 in [0, 1)."""
    bits = _word_bits(x)
    signed = x.to(core.get_int_dtype(bits, signed=True), bitcast=True)
    # A negative word is inverted, so -1 counts as 0 and the least word as the greatest.
    return (signed ^ (signed >> (bits - 1))) * _UNIT_SCALES[bits]


@plain_builtin
def rand(seed: Any, offset: Any, n_rounds: Any = N_ROUNDS_DEFAULT, _semantic: Semantic = ACTIVE) -> tensor:
    """A uniform float32 in [0, 1) for each offset."""
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


@plain_builtin
def rand4x(seed: Any, offsets: Any, n_rounds: Any = N_ROUNDS_DEFAULT, _semantic: Semantic = ACTIVE) -> Any:
    """Four tiles of uniform float32 in [0, 1)."""
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


@plain_builtin
def pair_uniform_to_normal(u1: Any, u2: Any, _semantic: Semantic = ACTIVE) -> Any:
    """Two standard normal values from two uniform ones, by the Box-Muller transform."""
    radius = math.sqrt(math.log(core.maximum(u1, 1.0e-7)) * -2.0)
    angle = u2 * 6.283185307179586
    return radius * math.cos(angle), radius * math.sin(angle)


@plain_builtin
def randn(seed: Any, offset: Any, n_rounds: Any = N_ROUNDS_DEFAULT, _semantic: Semantic = ACTIVE) -> tensor:
    """A standard normal float32 for each offset."""
    return pair_uniform_to_normal(*rand4x(seed, offset, n_rounds)[:2])[0]


@plain_builtin
def randn4x(seed: Any, offset: Any, n_rounds: Any = N_ROUNDS_DEFAULT, _semantic: Semantic = ACTIVE) -> Any:
    """Four tiles of standard normal float32."""
    uniform = rand4x(seed, offset, n_rounds)
    return (*pair_uniform_to_normal(*uniform[:2]), *pair_uniform_to_normal(*uniform[2:]))
