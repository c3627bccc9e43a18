"""Python and a native recipe test the same guards, so each change must fail both."""

import types

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.dependencies import Guards
from terrazzo.runtime.mode import launch_mode
from terrazzo.runtime.replay.builtin import native_launcher
from terrazzo.runtime.replay.recipe import Recipe


@terrazzo.jit
def nothing():
    tl.program_id(0)


CHANGES = {
    "an entry is replaced": lambda state: state.table.update(present=2),
    "an entry is added": lambda state: state.table.update(absent=2),
    "an attribute is deleted": lambda state: delattr(state, "number"),
    "a list shrinks": lambda state: state.short.pop(),
    "an element is replaced": lambda state: state.short.__setitem__(1, 2.0),
    "an element of a long list is replaced": lambda state: state.long.__setitem__(99, 0),
    "a result differs": lambda state: state.array.fill(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_fails_both_paths(change):
    state = types.SimpleNamespace(table={"present": 1}, number=5, short=[1, 2], long=[*range(100)])
    state.array, guards = np.zeros(1), Guards()
    guards.entry(state.table, "present")
    guards.entry(state.table, "absent")
    guards.watch(state, "number")
    guards.contents(state.short, iter)
    guards.contents(state.long, iter)
    guards.probe(state.array.any)
    kernel = nothing[(1,)]()
    recipe = Recipe(kernel, nothing.specialize()[0], launch_mode())
    recipe.require(guards)
    replay = native_launcher([recipe.finish(0, (), {}, ())], lambda grid: None)
    assert guards.hold()
    assert replay((1,)) is kernel
    CHANGES[change](state)
    assert not guards.hold()
    assert replay((1,)) is None
