"""Making tiles, and moving their elements about."""

import numpy as np

from terrazzo.testing.conformance.catalog import parametrize

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
Y = -X


def test_new_tiles(check):
    code = "tl.arange(-2, 5), tl.full((3,), 2.5, tl.float16), tl.full([2], n, tl.int8)"
    check(code, (np.int32(range(-2, 5)), np.float16([2.5] * 3), np.int8([7, 7])), n=np.int32(7))
    check("tl.zeros((2, 3), tl.int64)", np.zeros((2, 3), np.int64))
    check("tl.zeros_like(x), tl.full((), 0.1, tl.float64)", (0 * X, 0.1), x=X)


@parametrize(
    ("code", "expected"),
    [
        (
            "x.reshape(4, 6), tl.view(x, [24]), tl.reshape(x, (6, 4))",
            (X.reshape(4, 6), X.ravel(), X.reshape(6, 4)),
        ),
        ("tl.ravel(x), x[:1, :1, 1:2].item()", (X.ravel(), X[0, 0, 1])),
        ("tl.permute(x, 2, 0, 1), x.trans((1, 0, 2))", (X.transpose(2, 0, 1), X.transpose(1, 0, 2))),
        ("tl.trans(x), x.T", (X.swapaxes(1, 2), X.swapaxes(1, 2))),
        ("tl.expand_dims(x, (0, -1)), tl.unsqueeze(x, 1)", (X[None, ..., None], X[:, None])),
        ("tl.squeeze(x[:, 1:2], 1)", X[:, 1]),
        ("tl.broadcast_to(x[0, 0], 2, 4)", np.broadcast_to(X[0, 0], (2, 4))),
        ("tl.broadcast(x[0, :, :1], y[0, 0])", tuple(np.broadcast_arrays(X[0, :, :1], Y[0, 0]))),
        ("tl.cat(x, y), tl.cat(x, y[:, :, :1], dim=2)", (np.vstack([X, Y]), np.dstack([X, Y[:, :, :1]]))),
        ("tl.join(x, y), tl.join(x[0, 0, 1], y[0, 0, 1])", (np.stack([X, Y], -1), np.float32([1, -1]))),
        ("tl.split(x[..., 1:3])", (X[..., 1], X[..., 2])),
        ("tl.interleave(x, y)", np.stack([X, Y], -1).reshape(2, 3, 8)),
        ("tl.flip(x), x.flip(1)", (X[..., ::-1], X[:, ::-1])),
    ],
)
def test_rearrangements(check, code, expected):
    check(code, expected, x=X, y=Y)


def test_constant_indices_follow_numpy(check):
    s = np.s_
    cases = {
        "1": s[1],
        "-1, None, 1:": s[-1, None, 1:],
        ":, ::2, 3:0:-2": s[:, ::2, 3:0:-2],
        "..., None, -2": s[..., None, -2],
        "1, 2, 3": s[1, 2, 3],
        ":, :99": s[:, :99],
    }
    check(", ".join(f"x[{text}]" for text in cases), tuple(X[index] for index in cases.values()), x=X)


@parametrize("axis", [0, 1, -1])
def test_gather(check, rng, axis):
    shape = list(X.shape)
    shape[axis] = 5
    index = rng.integers(0, X.shape[axis], shape)
    check(f"tl.gather(x, i, {axis})", np.take_along_axis(X, index, axis), x=X, i=index)


def test_swizzle2d_walks_down_groups_of_rows(check):
    order = [(i, j) for top in range(0, 5, 2) for j in range(3) for i in range(top, min(top + 2, 5))]
    rows, columns = np.int32(order).T.reshape(2, 5, 3)
    check("tl.swizzle2d(tl.arange(0, 5)[:, None], tl.arange(0, 3)[None, :], 5, 3, 2)", (rows, columns))


def test_a_rearranged_range_is_still_signed(check):
    i = np.arange(4, dtype=np.int32)[::-1]
    check("tl.flip(tl.arange(0, 4)) > n, tl.arange(0, 8)[1::2] // n", (i > -2, -i[::-1]), n=np.int32(-2))
