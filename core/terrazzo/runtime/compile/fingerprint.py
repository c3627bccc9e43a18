"""The parts of a cache key: the compiler, its options, and the IR that it is given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from terrazzo.cache.keys import compiler_key, digest, source_digest
from terrazzo.plugin import Backend, Options
from terrazzo.plugin.registry import registry

if TYPE_CHECKING:
    from terrazzo import ir
    from terrazzo.errors import Span


def toolchain_key(backend: Backend) -> str:
    """Covers the target, its tools, and the code of the core and of each plugin that has a say."""
    installed = registry()  # once: threads that start a process together may each make one
    family = installed.family_of(backend.target)
    involved = [p for p in installed.plugins.values() if p.family is family or p.extends_others]
    sources = sorted((plugin.name, source_digest(plugin.module_name)) for plugin in involved)
    return digest(compiler_key(), sources, backend.target, backend.hash())


def effective_options(backend: Backend, options: Options) -> dict[str, Any]:
    """The options that can change the back end's output."""
    return {name: value for name, value in vars(options).items() if name not in backend.ignored_options}


def library_digests(options: Options) -> list[str]:
    """What the files in `extern_libs` hold."""
    digests = []
    for _, path in options.extern_libs:
        try:
            with open(path, "rb") as library:
                digests.append(digest(library.read()))
        except OSError:  # the back end may have no use for it
            digests.append("")
    return digests


def ir_digest(function: ir.Function) -> str:
    """Covers all of the IR but the paths of its source files, so that machines agree on it."""
    from terrazzo import ir

    files: dict[str, int] = {}

    def place(span: Span | None) -> tuple[Any, ...]:
        return (files.setdefault(span.file, len(files)), *span[1:-1], place(span.caller)) if span else ()

    return digest(ir.to_text(function, spans=False), [place(op.span) for op in function.body.walk()])
