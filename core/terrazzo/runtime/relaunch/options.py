"""Holding the options that a launch gives to those that a kernel was compiled with."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from terrazzo.plugin import Target
from terrazzo.plugin.registry import registry
from terrazzo.runtime.driver import make_backend
from terrazzo.runtime.relaunch.signature import Misfit


def portable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON keeps them, and with libraries known by the names of their files."""
    portable = json.loads(json.dumps(options, default=str))
    if libraries := portable.get("extern_libs"):
        portable["extern_libs"] = [[name, os.path.basename(path)] for name, path in dict(libraries).items()]
    return portable


def require_options(target: Target, compiled: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raise `Misfit` if `@jit` would compile other code for the options that are `given`."""
    backend, compiled = make_backend(target), portable_options(compiled)
    known = vars(backend.parse_options({})).keys()
    for name, value in portable_options(given).items():
        if name == "arch":
            if value and registry().parse_architecture(str(value)) != target:
                raise Misfit(f"it is not compiled for {value}")
        elif name not in known | backend.ignored_options:
            raise Misfit(f"{name!r} is no parameter, and no option of {target.backend}")
        elif name not in backend.ignored_options and value not in (None, {}, compiled.get(name)):
            raise Misfit(f"it is compiled with {name}={compiled.get(name)!r}, not {value!r}")


def differences(target: Target, compiled: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in `compiled` that are not what `@jit` would take for a launch that has `given`."""
    defaults = vars(make_backend(target).parse_options({}))
    wanted = portable_options(defaults | {name: value for name, value in given.items() if value is not None})
    return {name: compiled[name] for name in defaults if name in compiled and compiled[name] != wanted[name]}
