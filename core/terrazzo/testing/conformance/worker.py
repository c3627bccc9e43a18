"""The process that loads the plugin and runs cases. Requests and replies are lines of JSON.

A request is the name of a function here, the seconds that it may take, and its arguments.
"""

from __future__ import annotations

import faulthandler
import functools
import importlib.util
import json
import os
import sys
import traceback
from typing import Any

import numpy as np

from terrazzo import knobs
from terrazzo.errors import CompilationError, TargetError, TerrazzoError
from terrazzo.host.processes import on_fork
from terrazzo.plugin import Driver, Family, Target
from terrazzo.plugin.registry import registry
from terrazzo.runtime.driver import driver, make_backend
from terrazzo.runtime.jit import JITFunction
from terrazzo.testing.conformance.catalog import Unsupported, cases
from terrazzo.testing.conformance.copies import run_on_copies
from terrazzo.testing.conformance.snippets import define
from terrazzo.testing.conformance.subject import Run, Subject

Reply = dict[str, Any]


def identify(name: str) -> Reply:
    """The architecture that `name` stands for, and what there is to run it. "" is the default device's."""
    family = next((family for family in registry().families if family.name == name), None)
    try:
        if not name or (family and family.parse_architecture(name) is None):
            name = _present_architecture(family)
        target = registry().parse_architecture(name)
    except TargetError as error:
        return {"unknown": str(error)}
    family = registry().family_of(target)
    return {
        "arch": name,
        "has_device": family.driver_class().is_active(),
        "has_simulator": bool(family.simulated_chip),
    }


def _present_architecture(family: Family | None) -> str:
    if family and not family.driver_class().is_active():
        raise TargetError(
            f"the plugin {family.name!r} finds no device; name one of {', '.join(family.architectures)}"
        )
    present = (driver.of(family) if family else driver.default).get_current_target()
    family = registry().family_of(present)
    listed = (name for name in family.architectures if family.parse_architecture(name) == present)
    return next(listed, str(present.arch))


def rehearse(arch: str, way: str) -> Reply:
    """Compile a trivial kernel, to find what would stop every case: a missing tool, or the wrong device."""
    target = _select(arch, way)
    family, kernel = registry().family_of(target), define(["Out"], "tl.store(Out, 1)")
    try:
        with knobs.compilation.scope():
            knobs.compilation.dump_ir = False  # a dump should hold only the cases' kernels
            compiled = kernel.warmup(np.int32, grid=(1,))
        if way == "device":
            compiled._init_handles()
    except TargetError as error:
        return {"obstacle": str(error)}
    needs_torch = "cpu" not in family.device_types and family.driver_class().device_copy is Driver.device_copy
    if way == "device" and needs_torch and not importlib.util.find_spec("torch"):
        return {"obstacle": "arrays cannot reach the device; install torch, or implement Driver.device_copy"}
    return {}


def run_case(arch: str, way: str, name: str) -> Reply:
    case, subject = cases()[name], None
    try:
        target = _select(arch, way)
        subject = Subject(_way_to_run(target, way), make_backend(target).capabilities)
        case.run(subject)
    except Unsupported as reason:
        return {"outcome": "unsupported", "detail": str(reason)}
    except Exception as error:
        # Code that was run may have damaged this process.
        needs_restart = not isinstance(error, CompilationError)
        source = subject.source if subject else ""
        return {
            "outcome": "failed",
            "detail": _explain(error),
            "source": source,
            "needs_restart": needs_restart,
        }
    return {"outcome": "passed", "needs_restart": case.fails_an_assertion and way == "device"}


def _select(arch: str, way: str) -> Target:
    runtime = knobs.runtime
    runtime.override_arch, runtime.simulate = arch, way == "simulator"
    runtime.interpret = runtime.debug = False
    knobs.compilation.verify = True
    return registry().parse_architecture(arch)


def _way_to_run(target: Target, way: str) -> Run:
    family = registry().family_of(target)
    if way == "compiler":
        return _compile_and_interpret
    if way == "simulator" or "cpu" in family.device_types:
        return JITFunction.run
    return functools.partial(run_on_copies, driver.of(family), family.device_types[0], JITFunction.run)


def _compile_and_interpret(kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
    """The interpreter's results let a case go on to its later kernels."""
    kernel.run(*args, **kwargs | {"warmup": True})
    with knobs.runtime.scope():
        knobs.runtime.interpret = True
        kernel.run(*args, **kwargs)


def _explain(error: BaseException) -> str:
    """The text of a failure. It has a traceback only where that leads to a fault in Python code."""
    if type(error) is AssertionError and error.args:
        return str(error).strip()
    if isinstance(error, TerrazzoError):
        cause = error.__cause__
        return f"{type(error).__name__}: {error}" + (
            f"\n{_explain(cause)}" if cause and cause.__traceback__ else ""
        )
    return "".join(traceback.format_exception(type(error), error, error.__traceback__, limit=-5)).strip()


def serve() -> None:
    # Kernels and tools print, so the replies get a descriptor of their own.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    on_fork(after_in_child=replies.close)  # or a child of the plugin's would hide this process's end
    faulthandler.enable()
    cases()  # import the cases now, so that it does not count toward the first one's time limit
    actions: dict[str, Any] = {action.__name__: action for action in (identify, rehearse, run_case)}
    for line in requests:
        action, seconds, *arguments = json.loads(line)
        # The watchdog needs no GIL, and so also ends a kernel that spins.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            reply = actions[action](*arguments)
        except Exception as error:
            reply = {"outcome": "failed", "detail": _explain(error)}
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        print(json.dumps(reply), file=replies, flush=True)
