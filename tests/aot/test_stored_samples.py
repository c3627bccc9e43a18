"""Bundles that earlier releases wrote still run. If one fails, give the format or the ABI a new version."""

import pathlib

import numpy as np
import pytest
import terrazzo
from needs import require
from terrazzo import aot
from terrazzo.errors import DeviceAssertionError
from terrazzo.tools.tensor_descriptor import TensorDescriptor

SAMPLES = pathlib.Path(__file__).with_name("samples")
PLUGINS = {
    "cpu": "terrazzo_cpu",
    "sm80": "terrazzo_nvidia",
    "sm90": "terrazzo_nvidia",
    "gfx942": "terrazzo_amd",
}


@pytest.fixture(params=sorted(SAMPLES.glob("*.tzb")), ids=lambda path: path.stem)
def bundle(request):
    return aot.load(request.param)


@pytest.fixture(params=PLUGINS, autouse=True)
def device(request, simulate, monkeypatch):
    pytest.importorskip(PLUGINS[request.param])
    monkeypatch.setenv("TERRAZZO_PTXAS_PATH", "absent")
    monkeypatch.setenv("TERRAZZO_HIP_LLD_PATH", "absent")
    if request.param == "cpu":
        require("linux")  # the samples' code is for it
    else:
        simulate(request.param)


def test_every_kind_of_argument(bundle):
    out = np.zeros(9)
    bundle["arguments"][(1,)](out, True, 1, (2**41, 0.25), -3, 1.5, -2.5, 0.1)
    assert (-out).tolist() == [1, 1, 2**41, 0.25, -3, 1.5, -2.5, 0.1, np.inf]


def test_a_function_of_an_early_bundle_is_known_by_its_name(bundle):
    out = np.zeros(9)
    bundle["arguments"][(1,)](out, True, 1, (2**41, 0.25), -3, 1.5, -2.5, 0.1, negate, debug=False)
    assert out[2] == -(2**41)


@terrazzo.jit
def negate(value):
    return -value


def test_a_product_through_a_descriptor(bundle):
    x = np.random.default_rng(0).integers(-4, 4, (2, 32, 32)).astype(np.float16)
    expected = x @ x
    bundle["square"][(2,)](TensorDescriptor.from_tensor(x.reshape(64, 32), [32, 32]))
    np.testing.assert_array_equal(x, expected)


def test_printing_and_assertions(bundle, capfd):
    x = np.array([7, 70], np.int32)
    bundle["report"][(1,)](x)
    assert "value: 7\n" in capfd.readouterr().out
    with pytest.raises(DeviceAssertionError, match="too large"):
        bundle["report"][(2,)](x)
