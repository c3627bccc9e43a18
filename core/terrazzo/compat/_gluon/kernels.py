"""`@gluon.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from terrazzo.compat._gluon import GLUON
from terrazzo.runtime.jit import JITFunction, T


class GluonJITFunction(JITFunction[T]):
    """It has a kernel's source and parameters, so that autotuners and other decorators can wrap it."""

    def is_gluon(self) -> bool:
        return True

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GLUON.error(f"the Gluon kernel {self.__name__} ({self.source.file}:{self.source.line})")

    run = specialize = preload = __call__ = _refuse


def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    return functools.partial(jit, **settings) if fn is None else GluonJITFunction(fn, **settings)
