"""A back end sees an optional op only if it asks for it."""

import dataclasses

import numpy as np
import pytest
from terrazzo import knobs, passes
from terrazzo.ir import ops
from terrazzo.plugin import Stage
from terrazzo.runtime.driver import current_target, make_backend
from terrazzo.testing.conformance.snippets import define


@pytest.mark.parametrize(("optional_ops", "product"), [([], ops.dot), (["dot_scaled"], ops.dot_scaled)])
def test_the_first_stage_is_given(monkeypatch, tmp_path, optional_ops, product):
    backend, seen = type(make_backend(current_target())), set()
    usual_stages = backend.stages

    def look(function, metadata):
        seen.update(op.kind for op in function.body.walk())
        return passes.decompose_optional_ops(function)

    capabilities = dataclasses.replace(backend.capabilities, optional_ops=frozenset(optional_ops))
    monkeypatch.setattr(backend, "capabilities", capabilities)
    monkeypatch.setattr(backend, "stages", lambda *args: [Stage("look", look), *usual_stages(*args)])
    code = """
        ones, scales = tl.full([1, 32], 1, tl.bfloat16), tl.load(S + tl.zeros([1, 1], tl.int32))
        tl.store(Out, tl.dot_scaled(ones, scales, "bf16", ones.T, None, "bf16").item())
    """
    with knobs.cache.scope():
        knobs.cache.dir = str(tmp_path)
        define(["S", "Out"], code)[(1,)](np.uint8([128]), out := np.zeros(1, np.float32))
    assert seen & {ops.dot, ops.dot_scaled} == {product} and out[0] == 64
