"""Running a test's body in a new process, for tests that may leave a device unusable."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass
class ProcessResult:
    #: What the function raised, or None.
    exc: BaseException | None
    #: All that the process wrote to its standard error, native code included.
    driver_stderr_output: str


def run_in_process(
    client_fn: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
) -> ProcessResult:
    """Call a module-level function in a new Python process, with `env` added to its environment.

    If the process dies, the result holds a `RuntimeError` with its exit status.
    """
    name = getattr(client_fn, "__qualname__", "<locals>")
    if "<" in name:
        raise ValueError(f"run_in_process needs a function defined at the top of a module, not {client_fn!r}")
    module = client_fn.__module__
    with tempfile.TemporaryDirectory(prefix="terrazzo-") as folder:
        request, reply = Path(folder, "request"), Path(folder, "reply")
        location = (module, getattr(sys.modules.get(module), "__file__", None), name)
        request.write_bytes(pickle.dumps(location) + pickle.dumps((args, kwargs or {})))
        program = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m._serve(*sys.argv[1:3])"
        child = subprocess.run(
            [sys.executable, "-c", program, request, reply, *sys.path],
            env={**os.environ, **(env or {})},
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        if not reply.exists():
            return ProcessResult(
                RuntimeError(f"the process ended with status {child.returncode}"), child.stderr
            )
        return ProcessResult(pickle.loads(reply.read_bytes()), child.stderr)


def _serve(request: str, reply: str) -> None:
    outcome = None
    try:
        with open(request, "rb") as stream:
            module, file, name = pickle.load(stream)
            function: Any = reduce(getattr, name.split("."), _load(module, file))
            args, kwargs = pickle.load(stream)
        function(*args, **kwargs)
    except BaseException as error:
        outcome = error
    try:
        data = pickle.dumps(outcome)
        pickle.loads(data)
    except Exception:
        data = pickle.dumps(RuntimeError("".join(traceback.format_exception(outcome))))
    Path(reply).write_bytes(data)


def _load(name: str, file: str | None) -> ModuleType:
    """Import a module. A script, or a test in pytest's importlib mode, can be found only by its file."""
    try:
        found = util.find_spec(name)
    except (ImportError, ValueError):
        found = None
    if file is None or (found is not None and found.origin == file):
        return import_module(name)
    # Under another name, so that a script's `if __name__ == "__main__"` does not run again.
    spec = util.spec_from_file_location("__parent_main__" if name == "__main__" else name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = sys.modules[spec.name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
