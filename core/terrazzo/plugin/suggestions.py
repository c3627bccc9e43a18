"""Which distribution to suggest for an architecture, a back end or a device that no plugin serves."""

from __future__ import annotations

from typing import NamedTuple


class Suggestion(NamedTuple):
    plugin: str
    distribution: str
    prefixes: tuple[str, ...]
    backend: str


SUGGESTIONS = (
    Suggestion("cpu", "terrazzo", ("cpu", "x86", "neoverse"), "cpu"),
    Suggestion(
        "nvidia", "terrazzo-nvidia", ("nvidia", "cuda", "sm", "7", "8", "9", "10", "11", "12"), "cuda"
    ),
    Suggestion("amd", "terrazzo-amd", ("amd", "hip", "rocm", "gfx"), "hip"),
)


def suggest(name: str) -> Suggestion | None:
    return next((entry for entry in SUGGESTIONS if name.lower().startswith(entry.prefixes)), None)
