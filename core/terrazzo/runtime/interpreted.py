"""Kernels under TERRAZZO_INTERPRET=1: the front end's IR, run by the interpreter, with no plugin or cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from terrazzo import interpreter, ir, knobs
from terrazzo.cache.keys import digest
from terrazzo.dependencies import recording
from terrazzo.host.floating_point import default_environment
from terrazzo.plugin import Grid, Launcher, Options
from terrazzo.runtime.arguments.validity import Validity
from terrazzo.runtime.compile.fingerprint import ir_digest
from terrazzo.runtime.compile.footprint import Footprint, written_parameters
from terrazzo.runtime.compile.pipeline import FIRST_STAGE, clean
from terrazzo.runtime.driver import Device
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.sources import ASTSource


class InterpretedKernel(CompiledKernel):
    #: Whether to look for races, and for NaNs.
    _checks = (False, False)

    def __init__(self, src: ASTSource, options: Mapping[str, Any]) -> None:
        parsed = Options.parse(options)
        with default_environment(), recording(src.roots()) as record:
            self._ir = function = clean(src.build(parsed, None))
        self._checks = knobs.runtime.check_races, knobs.runtime.check_nans
        self.validity = Validity(record, src.constants)
        if knobs.compilation.verify:
            ir.verify(function)
        recorded = {**vars(parsed), "name": function.name, "written": written_parameters(function)}
        recorded["footprint"] = Footprint.of(function)
        self.metadata_group = {}
        self._describe(
            src, digest(src.key(), ir_digest(function)), None, recorded, {FIRST_STAGE: ir.to_text(function)}
        )

    def _load(self, device: Device | None) -> Launcher:
        function, checked = self._ir, None
        if any(self._checks):
            from terrazzo.runtime.checks.interpreted import CheckedFunction

            checked = CheckedFunction(function, *self._checks)

        def launcher(
            grid: Grid, stream: int, values: Sequence[Any], extents: Any = None, names: Any = ()
        ) -> None:
            if checked:
                checked(grid, values, extents, names)
            else:
                interpreter.run(function, grid, values, extents)

        self.module = {None: launcher}
        return launcher
