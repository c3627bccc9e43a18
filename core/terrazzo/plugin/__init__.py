"""Everything that a plugin needs to declare itself."""

from terrazzo.plugin.debugging import DebugSites
from terrazzo.plugin.hooks import hookimpl
from terrazzo.plugin.interfaces import (
    API_VERSION,
    GPU_OPTIONS,
    Backend,
    Capabilities,
    Driver,
    Family,
    Grid,
    Launcher,
    Metadata,
    NativeEntry,
    OptionError,
    Options,
    Retry,
    Stage,
    Target,
    Usage,
)

__all__ = [
    "API_VERSION",
    "GPU_OPTIONS",
    "Backend",
    "Capabilities",
    "DebugSites",
    "Driver",
    "Family",
    "Grid",
    "Launcher",
    "Metadata",
    "NativeEntry",
    "OptionError",
    "Options",
    "Retry",
    "Stage",
    "Target",
    "Usage",
    "hookimpl",
]
