"""The hooks that a module in the entry-point group `terrazzo` may implement."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from collections.abc import Mapping

    from terrazzo.knobs import base_knobs
    from terrazzo.plugin.interfaces import Family, Options, Stage, Target

hookspec = pluggy.HookspecMarker("terrazzo")
hookimpl = pluggy.HookimplMarker("terrazzo")


@hookspec
def terrazzo_family() -> Family | None:
    """The hardware family that this plugin brings."""


@hookspec
def terrazzo_knobs() -> Mapping[str, base_knobs] | None:
    """This plugin's groups of knobs, by their names in `terrazzo.knobs`."""


@hookspec
def terrazzo_language_extras() -> Mapping[str, str] | None:
    """Modules of builtins for other plugins' targets: import paths, by their names in `tl.extra`."""


@hookspec
def terrazzo_edit_pipeline(target: Target, options: Options, stages: list[Stage]) -> None:
    """Change any target's pipeline in place."""
