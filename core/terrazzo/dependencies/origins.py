"""Whose code an object is: terrazzo's, Python's, an installed package's or the user's."""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from terrazzo import knobs

LITERALS = (bool, int, float, complex, str, bytes, type(None), np.generic)

#: Their functions compute from their arguments alone. What they print or log has no say in a kernel.
_PURE = frozenset(
    """
    abc bisect builtins cmath collections contextlib copy dataclasses decimal enum fractions functools heapq
    itertools logging math ml_dtypes numbers numpy operator re string struct terrazzo types typing warnings
    """.split()  # noqa: SIM905
)
#: These reach state that no name in the calling code leads to.
_IMPURE = {
    "builtins": ("__import__", "dir", "eval", "exec", "getattr", "globals", "hasattr", "input", "vars"),
    "decimal": ("getcontext", "localcontext"),
    "numpy": ("fromfile", "load", "loadtxt"),
}
_LOCKS = type(threading.Lock()), type(threading.RLock())


def package_of(value: Any) -> str:
    """The top-level package that defines a module, a class, a function, or an instance's class."""
    if isinstance(value, ModuleType):
        module = value.__name__
    elif isinstance(value, FunctionType):  # `functools.wraps` lends a wrapper another's `__module__`
        module = value.__globals__.get("__name__", "")
    elif isinstance(value, BuiltinFunctionType):
        module = value.__module__ or type(value.__self__).__module__
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    package = module.partition(".")[0]
    is_accelerator = package in sys.stdlib_module_names and package[1:] in _PURE  # such as `_operator`
    return package[1:] if is_accelerator else package


def is_pure(value: Any) -> bool:
    """Whether this is library code whose results rest on nothing but its arguments."""
    package = package_of(value)
    if isinstance(value, FunctionType | BuiltinFunctionType) and value.__name__ in _IMPURE.get(package, ()):
        return False
    return package in _PURE and not isinstance(value, knobs.base_knobs)


def opens_files(value: Any) -> bool:
    is_reader = isinstance(value, FunctionType | BuiltinFunctionType) and package_of(value) == "numpy"
    return value is open or package_of(value) == "pathlib" or (is_reader and not is_pure(value))


def is_inert(value: Any) -> bool:
    """Whether this library object holds no state that could change a result."""
    if (
        isinstance(value, _LOCKS)
        or package_of(value) == "logging"
        or value is sys.stdout
        or value is sys.stderr
    ):
        return True
    kind = type(value)
    if kind is operator.attrgetter or kind is operator.methodcaller:  # they hide the names that they read
        return False
    is_code = callable(value) or hasattr(kind, "__get__") or isinstance(value, Iterator)
    is_hashed_by_value = kind is object or kind.__hash__ not in (None, object.__hash__)
    return is_pure(value) and (is_code or (is_hashed_by_value and not hasattr(value, "__dict__")))


def is_installed(package: str) -> bool:
    """Whether the package came with Python or from an installer, and so is not the user's own code."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and (package in sys.stdlib_module_names or "-packages" in file)


def library_name(value: Any) -> str | None:
    """The name by which every process knows a function or class of terrazzo's, or a pure one of Python's."""
    if not callable(value) or package_of(value) not in ("terrazzo", "builtins", "math", "operator"):
        return None
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    is_at_home = getattr(sys.modules.get(module), name, None) is value
    is_library = module.partition(".")[0].lstrip("_") == package_of(value)
    return f"{module}.{name}" if is_at_home and is_library and is_pure(value) else None
