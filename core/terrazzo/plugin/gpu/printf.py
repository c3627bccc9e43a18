"""C's `printf`, on arguments that are read from a GPU's memory."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z)?([diuoxXcpsfFeEgGaA%])")


def format_printf(template: str, take: Callable[[int], bytes], string: Callable[[int], str]) -> str:
    """`take(size)` gives the next argument's bytes, and `string(pointer)` the text that `%s` stands for."""

    def convert(match: re.Match[str]) -> str:
        style, length, kind = match.groups()
        if kind == "%":
            return "%"
        if kind in "fFeEgGaA":
            (number,) = struct.unpack("<d", take(8))
            if kind in "aA":
                return re.sub(r"\.?0*p", "p", number.hex()) if math.isfinite(number) else str(number)
            return f"%{style}{kind}" % number
        data = take(8 if kind in "ps" or length in ("l", "ll", "z") else 4)
        number = int.from_bytes(data[: {"hh": 1, "h": 2}.get(length, 8)], "little", signed=kind in "di")
        if kind == "s":
            return f"%{style}s" % string(number)
        return f"%{style}s" % hex(number) if kind == "p" else f"%{style}{kind}" % number

    return _CONVERSION.sub(convert, template)
