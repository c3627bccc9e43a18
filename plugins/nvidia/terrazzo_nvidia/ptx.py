"""Reading and editing the text of PTX."""

from __future__ import annotations

import re
from collections import Counter

from terrazzo.errors import CompilationError, Span

_RESERVED = re.compile(r"|_|\d.*|WARP_SZ|vprintf|shared_memory|__assertfail|__nv.*|__cuda.*")
_ESCAPE = re.compile(r'\\(["\\])')


def symbol_for(name: str) -> str:
    """The kernel's name, as far as PTX allows."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"kernel_{plain}" if _RESERVED.fullmatch(plain) else plain


def with_header(ptx: str, version: int, target: str) -> str:
    """LLVM knows neither the newest versions nor the newest chips, so these two lines are set afterwards."""
    ptx = _with_directive(ptx, "version", f".version {version // 10}.{version % 10}")
    return _with_directive(ptx, "target", f".target {target}")


def with_register_limit(ptx: str, registers: int) -> str:
    return _with_directive(ptx, "reqntid", rf"\g<0>\n.maxnreg {registers}")


def with_explicit_cluster(ptx: str) -> str:
    """The launch must then give the cluster's size, or fail. If the kernel gave it, a launcher that knows no
    clusters would run too few programs. LLVM's attribute for this makes it miscompile `%cluster_ctarank`."""
    return _with_directive(ptx, "reqntid", r"\g<0>\n.explicitcluster")


def _with_directive(ptx: str, name: str, replacement: str) -> str:
    edited, count = re.subn(rf"^\.{name} .*$", replacement, ptx, count=1, flags=re.M)
    if not count:
        raise CompilationError(f"the PTX has no `.{name}` directive")
    return edited


def without_escaped_quotes(ptx: str) -> str:
    """ptxas takes `\\"` for the end of a file's name."""
    return re.sub(r"^\t\.file\s.*", lambda line: _ESCAPE.sub(_in_octal, line[0]), ptx, flags=re.M)


def _in_octal(escape: re.Match[str]) -> str:
    return f"\\{ord(escape[1]):03o}"


def is_portable(ptx: str) -> bool:
    """Whether it has none of the instructions that only the chip it was made for has."""
    return not re.search(
        r"^\s*(wgmma\.|tcgen05\.|mma\S+block_scale|setmaxnreg\.|tensormap\.replace)", ptx, re.M
    )


def version_of(ptx: str) -> int:
    match = re.search(r"^\.version (\d+)\.(\d)", ptx, re.M)
    return int(match[1] + match[2]) if match else 0


def source_of(ptx: str, line_number: int, function: str) -> Span | None:
    """The kernel's line that a line of PTX was made from, if there is line information."""
    before = "\n".join(ptx.split("\n")[:line_number])
    locations = re.findall(r"^\s*\.loc\s+(\d+) ([1-9]\d*) (\d+)", before, re.M)
    if not locations:
        return None
    number, line, column = locations[-1]
    file = re.search(rf'^\s*\.file\s+{number} "(.*)"', ptx, re.M)
    start = max(int(column) - 1, 0)
    if file is None:
        return None
    path = file[1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
    return Span(path, int(line), start, start, function)


def matrix_instructions(text: str) -> Counter[str]:
    """Their names leave out the qualifiers that nearly all have, as in `wgmma.m64n128k16.f32.f16.f16`."""
    found = re.findall(r"(?<![\w.])(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)[\w.:]*", text)
    return Counter(re.sub(r"\.(mma_async|sync|aligned|row|col|cta_group::1)\b", "", name) for name in found)
