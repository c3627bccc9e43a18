"""What the examples share: checking a result, and timing it beside NumPy."""

import numpy as np
from terrazzo.testing import do_bench


def check_and_time(name, ours, numpy_peer, reference, tolerance):
    np.testing.assert_allclose(ours(), reference, rtol=tolerance, atol=tolerance)
    our_ms, peer_ms = (do_bench(function, return_mode="median") for function in (ours, numpy_peer))
    print(f"{name}: matches the float64 reference")
    print(f"  terrazzo {our_ms:.3f} ms, NumPy {peer_ms:.3f} ms: {peer_ms / our_ms:.2f}x NumPy's speed")
