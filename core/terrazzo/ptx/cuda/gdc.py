"""Control of dependent launches: with `launch_pdl=True`, a kernel may start before the last one has ended."""

from __future__ import annotations

from typing import Any

from terrazzo.language.core import builtin


def _control(action: str, semantic: Any) -> None:
    """Elsewhere launches never overlap, so there is nothing to do."""
    target = semantic.target
    if target is not None and target.backend == "cuda" and target.arch >= 90:
        semantic.inline_asm(f"griddepcontrol.{action};", "", [], (), False, 1)


@builtin
def gdc_wait(_semantic: Any = None) -> None:
    """Wait until the kernel before this one has ended, and see all that it wrote."""
    _control("wait", _semantic)


@builtin
def gdc_launch_dependents(_semantic: Any = None) -> None:
    """Let the next kernel start, once every program has called this or has ended."""
    _control("launch_dependents", _semantic)
