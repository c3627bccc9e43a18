"""`tl.extra.hip`."""

from __future__ import annotations

import sys

from terrazzo.language.extra import libdevice

from terrazzo_amd.language.utils import memrealtime, num_threads, num_warps, smid

__all__ = ["libdevice", "memrealtime", "num_threads", "num_warps", "smid"]

# It is the same on every target, and programs import it from here even where there is no GPU.
sys.modules[f"{__name__}.libdevice"] = libdevice
