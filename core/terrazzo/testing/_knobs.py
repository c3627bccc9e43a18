"""Giving a test the default settings."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator

from terrazzo import knobs


@contextlib.contextmanager
def default_knobs(keep: Collection[str] = ()) -> Iterator[None]:
    """Put each group not named in `keep` at its defaults. On leaving, undo that and every change since."""
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, knobs, "propagate_env", knobs.propagate_env)
        knobs.propagate_env = True
        for name, group in knobs.groups().items():
            undo.enter_context(group.scope())
            if name not in keep:
                for knob in group.reset().knob_descriptors.values():
                    for variable in knob.variables:
                        os.environ.pop(variable, None)
        knobs.refresh_knobs()
        yield
