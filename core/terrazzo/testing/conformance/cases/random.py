"""Random numbers, which are the same on every target."""

import numpy as np

from terrazzo.testing.conformance.catalog import parametrize


def philox(counter, key, rounds=10):
    """Philox4x32 on Python integers."""
    (a, b, c, d), (k0, k1) = counter, key
    for round in range(rounds):
        high0, low0 = divmod(0xD2511F53 * a, 2**32)
        high1, low1 = divmod(0xCD9E8D57 * c, 2**32)
        keys = (k0 + round * 0x9E3779B9) % 2**32, (k1 + round * 0xBB67AE85) % 2**32
        a, b, c, d = high1 ^ b ^ keys[0], low1, high0 ^ d ^ keys[1], low0
    return a, b, c, d


def words(seed, offsets, rounds=10):
    key = divmod(seed % 2**64, 2**32)[::-1]
    return np.uint32([philox((*divmod(int(k), 2**32)[::-1], 0, 0), key, rounds) for k in offsets]).T


def uniform(word):
    signed = word.view(np.int32)
    return np.where(signed < 0, ~signed, signed).astype(np.float32) * np.float32(4.6566127342e-10)


def test_the_known_answer_of_random123(check):
    counter = np.uint32([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344])
    expected = tuple(np.uint32([0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]))
    check(
        "tl.philox_impl(c[0], c[1], c[2], c[3], k[0], k[1])",
        expected,
        c=counter,
        k=np.uint32([0xA4093822, 0x299F31D0]),
    )
    check(
        "tl.philox(0x299F31D0A4093822, c[0], c[1], c[2], c[3])", expected, c=counter, options={"debug": True}
    )


def test_64_bit_words_match_numpy(check):
    expected = np.random.Philox(key=12345, counter=[6, 1, 2, 3]).random_raw(4)  # it counts before it draws
    check("tl.philox(12345, c[0], c[1], c[2], c[3])", tuple(expected), c=np.uint64([7, 1, 2, 3]))


@parametrize("seed", [0, -3, 2**40 + 5])
def test_random_integers(check, seed):
    offsets = np.int64([0, 1, 2**31, 2**33 + 9])
    expected = (*words(seed, offsets), words(seed, range(4), 7)[0])
    check(f"*tl.randint4x({seed}, i), tl.randint({seed}, tl.arange(0, 4), n_rounds=7)", expected, i=offsets)


def test_uniform_floats(check):
    expected = uniform(words(1, range(9)))
    check("tl.rand(1, i), *tl.rand4x(1, i)", (expected[0], *expected), i=np.int32(range(9)))
    edges = np.uint32([0, 2**31 - 1, 2**31, 2**32 - 1])
    assert uniform(edges).max() < 1
    check("tl.uint_to_uniform_float(x)", uniform(edges), x=edges)


def test_normal_floats(check):
    u = uniform(words(1, range(9)))
    normal = [
        np.sqrt(-2 * np.log(u[k])) * f(np.float32(2 * np.pi) * u[k + 1])
        for k in (0, 2)
        for f in (np.cos, np.sin)
    ]
    check("tl.randn(1, i), *tl.randn4x(1, i)", (normal[0], *normal), atol=1e-5, i=np.int32(range(9)))
    check("tl.pair_uniform_to_normal(a, b)", tuple(normal[:2]), atol=1e-5, a=u[0], b=u[1])
