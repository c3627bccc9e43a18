"""Finding a function's source: in files, notebooks, `python -c` and the interactive prompt."""

from __future__ import annotations
import __future__

import ast
import contextlib
import inspect
import linecache
import re
import sys
import tokenize
import unicodedata
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from terrazzo import knobs
from terrazzo.errors import CompilationError

_DEF = re.compile(r"([ \t\f]*)def\s+([^\s(\[]+)")


class Source(NamedTuple):
    """A function's text from `def` on, without its indentation, and where it stands in its file."""

    text: str
    file: str
    line: int
    indent: int


def file_lines(fn: FunctionType) -> list[str]:
    """The lines of the function's file as they are now. The file may change before they are needed."""
    linecache.checkcache(fn.__code__.co_filename)
    lines = linecache.getlines(fn.__code__.co_filename, fn.__globals__)
    return lines or (_being_executed(fn.__code__) if knobs.runtime.interpret else [])


def _being_executed(code: CodeType) -> list[str]:
    """Triton's interpreter needs no source, so it is given kernels by `exec`, whose caller has the text."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename, frame.f_code.co_name) != (code.co_filename, "<module>"):
        frame = frame.f_back
    if frame is None or (caller := frame.f_back) is None:
        return []
    flags = frame.f_code.co_flags & __future__.annotations.compiler_flag
    for text in (*caller.f_locals.values(), *caller.f_code.co_consts, *caller.f_globals.values()):
        if isinstance(text, str) and code.co_name in text:
            with contextlib.suppress(SyntaxError, ValueError):
                if compile(text, code.co_filename, "exec", flags, dont_inherit=True) == frame.f_code:
                    return text.splitlines(keepends=True)
    return []


def find_source(fn: FunctionType, lines: list[str]) -> Source:
    code = fn.__code__
    source = _extract(code, code.co_filename, lines, code.co_firstlineno) or _from_session(code)
    if source is None:
        raise CompilationError(
            f"the source of {fn.__qualname__} cannot be read from {code.co_filename!r}, and kernels are "
            "compiled from source. Define it with `def` in a .py file or a notebook; for code given to "
            "exec(), write it to a file and import that."
        )
    return source


def in_memory(text: str, label: str) -> Source:
    """A source that is in no file. It is entered in `linecache`, so that errors can quote it."""
    import hashlib

    file = f"<{label} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    return Source(text, file, 1, 0)


def _extract(code: CodeType, file: str, lines: list[str], first: int) -> Source | None:
    """The definition at line `first`, which may be that of a decorator."""
    for index in range(first - 1, len(lines)):
        line = lines[index].removeprefix("\ufeff")
        match = _DEF.match(line)
        if match and unicodedata.normalize("NFKC", match[2]) == code.co_name:
            try:
                block = inspect.getblock([line, *lines[index + 1 :]])
            except (SyntaxError, tokenize.TokenError):
                return None
            text = "".join(line.removeprefix(match[1]).rstrip("\r\n") + "\n" for line in block)
            return Source(text, file, index + 1, len(match[1]))
    return None


def _from_session(code: CodeType) -> Source | None:
    """Search what the user typed. A candidate counts only if it compiles to the function's own code."""
    for lines in _typed_text(code):
        for index in reversed(range(len(lines))):
            if not _DEF.match(lines[index]):
                continue
            source = _extract(code, "", lines[index:], 1)
            if source and _compiles_to(source.text, code):
                return in_memory(source.text, code.co_name)
    return None


def _typed_text(code: CodeType) -> Iterator[list[str]]:
    with contextlib.suppress(OSError, SyntaxError, tokenize.TokenError):
        yield inspect.getsourcelines(code)[0]
    if "-c" in sys.orig_argv[:-1]:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1].splitlines(keepends=True)
    if readline := sys.modules.get("readline"):
        entries = map(readline.get_history_item, range(1, readline.get_current_history_length() + 1))
        yield "\n".join(filter(None, entries)).splitlines(keepends=True)


def _compiles_to(text: str, code: CodeType) -> bool:
    import dis

    def outline(code: CodeType) -> list[object]:
        # How names are reached depends on the surrounding code, so only which ones appear is compared.
        steps = [step for step in dis.get_instructions(code) if step.opname.startswith(kept)]
        return [outline(s.argval) if isinstance(s.argval, CodeType) else repr(s.argval) for s in steps]

    kept = ("LOAD", "STORE", "BINARY", "INPLACE", "UNARY", "COMPARE", "IS_OP", "CONTAINS", "KW_NAMES")
    cells = "".join(f"    {name} = None\n" for name in code.co_freevars)
    try:
        outer = ast.parse(f"def outer():\n{cells}    pass").body[0]
        assert isinstance(outer, ast.FunctionDef)
        outer.body.append(ast.parse(text).body[0])
        module = compile(ast.Module([outer], []), "", "exec", dont_inherit=True)
    except SyntaxError:
        return False
    scope = next(const for const in module.co_consts if isinstance(const, CodeType))
    candidates = [const for const in scope.co_consts if isinstance(const, CodeType)]
    return any(other.co_name == code.co_name and outline(other) == outline(code) for other in candidates)
