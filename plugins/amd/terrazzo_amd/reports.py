"""What a kernel prints, and its failed assertion: the buffer that it writes them to, and the host's reading.

HIP's own `printf` needs ROCm's device libraries, and its assertions end the process. So a kernel that reports
anything is given a buffer of 64-bit words, which is read when it has ended. The buffer starts with a header,
zeroed before the launch. Each line then takes the number of its format, plus one, and a word for each value.
"""

from __future__ import annotations

import struct
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from terrazzo.errors import DeviceAssertionError, Span

#: The words of the header: how many words of lines were asked for, the number of the assertion that failed
#: first, plus one, and the three ids of its program.
USED, FAILED, PROGRAM_ID = 0, 1, 2
HEADER_WORDS = 5
#: The room for lines.
LINE_WORDS = 1 << 21


class Reports:
    """The reading of one kernel's buffer. `formats` and `assertions` are from its metadata."""

    def __init__(self, formats: Sequence[str], assertions: Sequence[Any]) -> None:
        self._formats, self._assertions = formats, assertions
        self.words = HEADER_WORDS + LINE_WORDS * bool(formats)

    def deliver(self, buffer: bytes) -> None:
        """Print the lines, and raise the error. `buffer` may end where the lines do."""
        header = struct.unpack_from(f"<{HEADER_WORDS}Q", buffer)
        if header[USED]:
            sys.stdout.write(self._lines(buffer[8 * HEADER_WORDS :][: 8 * header[USED]]))
        if header[USED] > LINE_WORDS:
            message = f"a launch printed more than fits in {LINE_WORDS >> 17} MiB; the rest is lost"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if header[FAILED]:
            message, span = self._assertions[header[FAILED] - 1]
            raise DeviceAssertionError.at(message, header[PROGRAM_ID:], _span(span)) from None

    def _lines(self, data: bytes) -> str:
        from terrazzo.simulator import format_printf

        words, lines = (data[at : at + 8] for at in range(0, len(data), 8)), []
        for word in words:
            if not (number := int.from_bytes(word, "little")):  # the first line that did not fit
                break
            lines.append(format_printf(self._formats[number - 1], lambda size: next(words)[:size], hex))
        return "".join(lines)


def _span(fields: Sequence[Any] | None) -> Span | None:
    """Metadata is kept as JSON, which makes lists of it."""
    return Span._make([*fields[:-1], _span(fields[-1])]) if fields else None
