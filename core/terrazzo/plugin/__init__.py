"""Everything that a plugin needs to declare itself."""

from terrazzo.plugin.hooks import hookimpl
from terrazzo.plugin.interfaces import (
    Backend,
    Capabilities,
    Driver,
    Family,
    Grid,
    Launcher,
    Metadata,
    Options,
    Stage,
    Target,
)

__all__ = [
    "Backend",
    "Capabilities",
    "Driver",
    "Family",
    "Grid",
    "Launcher",
    "Metadata",
    "Options",
    "Stage",
    "Target",
    "hookimpl",
]
