"""`tl.extra.hip` and `tl.extra.cpu`, where no plugin brings them. `libdevice` is the same on every target."""

import sys

from terrazzo.language.extra import libdevice

__all__ = ["libdevice"]

# A package in all but layout, so that `from ... import` can name the module below.
__path__: list[str] = []
sys.modules[f"{__name__}.libdevice"] = libdevice
