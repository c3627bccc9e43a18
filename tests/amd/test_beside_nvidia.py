"""A machine with both vendors' devices, which torch calls `cuda` alike."""

import pytest
import terrazzo
from cuda_stand_in import cuda, cuda_headers, stand_in_binary  # noqa: F401
from stand_ins import STREAM, Exporter, Tensor, pretend_torch

DLPACK_TYPES = {"cuda": 2, "hip": 10}

pytestmark = pytest.mark.parametrize(("build", "other"), [("cuda", "hip"), ("hip", "cuda")])


@pytest.fixture
def gpus(request, monkeypatch, build):
    found = {name: request.getfixturevalue(name) for name in DLPACK_TYPES}
    pretend_torch(monkeypatch, **{build: "7.0"})
    return found


def test_torchs_tensors_go_to_the_vendor_that_it_was_built_for(gpus, copy, build, other):
    copy[(1,)](Tensor(), Tensor())
    assert (len(gpus[build].launches), len(gpus[other].launches)) == (1, 0)
    assert terrazzo.driver.active.get_current_target().backend == build


def test_dlpack_arrays_go_to_their_own_vendor(gpus, copy, build, other):
    beside_torch, apart = Exporter(DLPACK_TYPES[build]), Exporter(DLPACK_TYPES[other])
    copy[(1,)](beside_torch, Tensor())
    copy[(1,)](apart, apart)
    assert [[launch.stream for launch in gpus[name].launches] for name in (build, other)] == [[STREAM], [0]]
    assert ({*beside_torch.streams}, {*apart.streams}) == ({STREAM}, {None})
    with pytest.raises(ValueError, match="must be on one device"):
        copy[(1,)](apart, Tensor())
