"""Helpers that only Triton's own tests ask for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import pytest

import terrazzo.language as tl
from terrazzo import knobs, testing
from terrazzo.compat._driver import get_active_torch_device
from terrazzo.compat._queries import max_shared_mem
from terrazzo.runtime.driver import driver


def str_to_triton_dtype(x: str) -> tl.dtype:
    return getattr(tl, "int1" if x == "bool" else x)


def tma_skip_msg(byval_only: bool = False) -> str:
    return "the target has no tensor memory accelerator"


requires_tma = pytest.mark.skipif(not testing.supports_tma(), reason=tma_skip_msg())


def get_hip_lds_size() -> int:
    return max_shared_mem(driver.active.get_current_device())


def default_alloc_fn(size: int, align: int, _: object) -> Any:
    import torch

    return torch.empty(size, dtype=torch.int8, device=get_active_torch_device(driver.active))


def _fresh_knobs_impl(
    skipped_attr: Collection[str] | None = None,
) -> tuple[Callable[[], ModuleType], Callable[[], None]]:
    """`testing.default_knobs`, as one function that enters and one that leaves."""
    undo = contextlib.ExitStack()

    def enter() -> ModuleType:
        undo.enter_context(testing.default_knobs(keep=skipped_attr or ()))
        return knobs

    return enter, undo.close
