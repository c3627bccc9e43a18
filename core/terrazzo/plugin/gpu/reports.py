"""What a GPU's kernel prints, and its failed assertion: the buffer that it writes, and the host's reading.

CUDA's `printf` drops lines in silence, and HIP's needs ROCm's device libraries. So a kernel that reports
anything is given a buffer of 64-bit words, which is read when it has ended. The buffer starts with a header,
zeroed before the launch. Each line then takes the number of its format, plus one, and a word for each value.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable

from terrazzo.errors import TargetError
from terrazzo.plugin.debugging import DebugSites
from terrazzo.plugin.gpu.printf import format_printf
from terrazzo.plugin.interfaces import Metadata

#: The words of the header: how many words of lines were asked for, the number of the assertion that failed
#: first, and the three ids of its program.
USED, FAILED, PROGRAM_ID = 0, 1, 2
HEADER_WORDS = 5
#: The words that follow the header, for lines.
LINE_WORDS = 1 << 23
#: The same for a stored kernel that has no `print_words` in its metadata.
_FIRST_LINE_WORDS = 1 << 21


class Reports:
    """The reading of one kernel's buffer."""

    def __init__(self, metadata: Metadata) -> None:
        self._formats, self._sites = metadata.get("print_formats", ()), DebugSites(metadata)
        self._name = metadata["name"]
        self.line_words = metadata.get("print_words", _FIRST_LINE_WORDS) if self._formats else 0
        self.words = HEADER_WORDS + self.line_words

    @classmethod
    def of(cls, metadata: Metadata) -> Reports | None:
        """None for a kernel that needs no buffer."""
        return cls(metadata) if metadata.get("print_formats") or metadata.get("assertions") else None

    def deliver(self, read: Callable[[int], bytes]) -> None:
        """Print the lines, and raise the error. `read(size)` gives the first bytes of the buffer."""
        header = struct.unpack(f"<{HEADER_WORDS}Q", read(8 * HEADER_WORDS))
        if used := min(header[USED], self.line_words):
            sys.stdout.write(self._lines(read(8 * (HEADER_WORDS + used))[8 * HEADER_WORDS :]))
        if header[FAILED]:
            raise self._sites.failure(header[FAILED], header[PROGRAM_ID:]) from None
        if header[USED] > used:
            raise TargetError(
                f"{self._name} has run, but it printed {8 * header[USED]} bytes of values, and only the "
                f"first {8 * used} of a launch are kept; print from fewer programs, or print smaller tiles"
            )

    def _lines(self, data: bytes) -> str:
        words, lines = (data[at : at + 8] for at in range(0, len(data), 8)), []
        for word in words:
            if not (number := int.from_bytes(word, "little")):  # the first line that was not written
                break
            lines.append(format_printf(self._formats[number - 1], lambda size: next(words)[:size], hex))
        return "".join(lines)
