"""`tl.extra.cuda`. Its functions are inline PTX, so they work on every target and need no plugin."""

from __future__ import annotations

import sys

from terrazzo.language.extra import libdevice
from terrazzo.ptx.cuda.gdc import gdc_launch_dependents, gdc_wait
from terrazzo.ptx.cuda.utils import (
    convert_custom_float8_sm70,
    convert_custom_float8_sm80,
    globaltimer,
    num_threads,
    num_warps,
    smid,
)

__all__ = [
    "convert_custom_float8_sm70",
    "convert_custom_float8_sm80",
    "gdc_launch_dependents",
    "gdc_wait",
    "globaltimer",
    "libdevice",
    "num_threads",
    "num_warps",
    "smid",
]

# It is the same on every target, and programs import it from here even where there is no GPU.
sys.modules[f"{__name__}.libdevice"] = libdevice
