"""Keeping the folders of the machine that compiled a kernel out of what is shipped."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from terrazzo.cache.managers import as_bytes
from terrazzo.errors import Span, TargetError
from terrazzo.plugin import Metadata
from terrazzo.runtime.compile.compiler import compile
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.relaunch.options import portable_options

#: A span in the IR's text, and the folder of its file, which ends with either kind of slash.
_FOLDER = re.compile(r'^(span @\d+ = ")(?:[^"\\\n]|\\.)*(?:/|\\\\)', re.MULTILINE)
_COMMENT = re.compile(r' // [^"\n]*$', re.MULTILINE)


def without_folders(kernel: CompiledKernel) -> CompiledKernel:
    """The kernel, compiled again from its IR if its binary names a folder, as a GPU's line table does."""
    text = kernel.asm.get("ttir", "")
    if not any(os.fsencode(folder) in as_bytes(kernel.kernel) for folder in _folders(kernel, text)):
        return kernel
    # A kernel that its IR does not reproduce must not be swapped for another.
    if not text or not is_same_code(_compile_text(text, kernel).asm, kernel.asm):
        raise TargetError(
            f"the binary of {kernel.name} names the folder of its source, and cannot be made again "
            "without that: a stage was overridden or not kept, or a knob has changed since. "
            "Compile it with TERRAZZO_DISABLE_LINE_INFO=1"
        )
    return _compile_text(_FOLDER.sub(r"\1", text), kernel)


def metadata_without_folders(recorded: Metadata, source_file: str) -> Metadata:
    """Files keep their names, for messages. They stand in spans, and at the start of facts about tools."""

    def shortened(value: Any) -> Any:
        match value:
            case [str(), int(), int(), int(), str(), list() | None]:
                span = Span(*value)
                return list(span._replace(file=os.path.basename(span.file), caller=shortened(span.caller)))
            case list():
                return [*map(shortened, value)]
            case dict():
                return {key: shortened(item) for key, item in value.items()}
        return value

    metadata = shortened(portable_options(recorded)) | {"source_file": source_file}
    paths = {key for key, value in metadata.items() if isinstance(value, str) and os.path.isabs(value)}
    paths = (paths - {"name", "symbol"}) | {"source_file"}
    return metadata | {key: os.path.basename(metadata[key]) for key in paths}


def is_same_code(one: Mapping[str, str | bytes], other: Mapping[str, str | bytes]) -> bool:
    """Whether two compilations gave the same outputs, in the stages that both have.

    LLVM numbers its comments in assembly through a whole process, and a binary may hold that assembly.
    """
    pairs = [(one[stage], other[stage]) for stage in one.keys() & other.keys()]
    texts = [(ours, its) for ours, its in pairs if isinstance(ours, str) and isinstance(its, str)]
    if all(ours == its for ours, its in texts):
        return all(ours == its for ours, its in pairs)
    return all(_COMMENT.sub("", ours) == _COMMENT.sub("", its) for ours, its in texts)


def _folders(kernel: CompiledKernel, text: str) -> set[str]:
    from terrazzo import ir

    files = {kernel.src.file}
    for op in ir.parse(text).body.walk() if text else ():
        span = op.span
        while span:
            files.add(span.file)
            span = span.caller
    return {folder for file in files if (folder := os.path.dirname(file).rstrip(os.sep))}


def _compile_text(text: str, like: CompiledKernel) -> CompiledKernel:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.ttir")).write_text(text, encoding="utf-8")
        return compile(path, like.metadata.target, like._options)
