"""A Python function as the compiler reads it: its text, its tree, and the variables that it can see."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

from terrazzo.errors import CompilationError, Span
from terrazzo.host.floating_point import default_environment
from terrazzo.language import source

TOO_DEEP = "the kernel's calls, branches and expressions nest too deeply to compile"


class Definition:
    """A function together with its source, which is found and parsed on first use."""

    #: Functions that may stand in for this one, and what chooses among them. They are hashed with it.
    _alternatives: Sequence[Any] = ()

    def __init__(self, fn: Callable[..., Any]) -> None:
        definition = inspect.unwrap(fn)
        if not isinstance(definition, FunctionType):
            raise TypeError(f"a kernel must be a function defined with `def`, not {fn!r}")
        self.fn: Any = fn
        self.__name__ = fn.__name__
        self.__qualname__ = fn.__qualname__
        self.__module__ = fn.__module__
        self.__doc__ = fn.__doc__
        self.__globals__ = definition.__globals__
        #: Part of terrazzo itself, whose code is in every cache key already.
        self.is_library = (fn.__module__ or "").startswith("terrazzo.")
        #: The cached `cache_key`. Set it to None to have it computed again.
        self.hash: str | None = None
        #: The global constants that its launches have been compiled with. See `Record.constants`.
        self.used_global_vals: dict[tuple[str, int], tuple[Any, dict[str, Any]]] = {}
        self._lines = None if self.is_library else source.file_lines(definition)
        self._source: source.Source | None = None
        self._tree: ast.Module | None = None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    @functools.cached_property
    def arg_names(self) -> list[str]:
        return list(self.signature.parameters)

    @property
    def source(self) -> source.Source:
        if self._source is None:
            definition = inspect.unwrap(self.fn)
            self._source = source.find_source(definition, self._lines or source.file_lines(definition))
        return self._source

    @property
    def src(self) -> str:
        """The source text, from `def` on."""
        return self.source.text

    @src.setter
    def src(self, text: str) -> None:
        raise AttributeError(
            "src cannot be set; call _unsafe_update_src(), and clear the hash of each caller"
        )

    @functools.cached_property
    def raw_src(self) -> list[str]:
        """The lines of `src`. Programs that generate kernels replace this and `starting_line_number`."""
        return self.src.splitlines(keepends=True)

    @functools.cached_property
    def starting_line_number(self) -> int:
        return self.source.line

    # Programs that generate a kernel from a template set these three, so that errors point at the template.

    @property
    def file_name(self) -> str:
        return self.source.file

    @file_name.setter
    def file_name(self, file: str) -> None:
        self._source = self.source._replace(file=file)

    @property
    def def_file_line_number(self) -> int:
        return self.source.line

    @def_file_line_number.setter
    def def_file_line_number(self, line: int) -> None:
        self._source = self.source._replace(line=line)

    @property
    def def_file_col_number(self) -> int:
        return self.source.indent + 1

    @def_file_col_number.setter
    def def_file_col_number(self, column: int) -> None:
        self._source = self.source._replace(indent=column - 1)

    def _unsafe_update_src(self, new_src: str) -> None:
        """Compile this text from now on. Callers keep their old `hash` until it is cleared."""
        try:
            original = source.find_source(inspect.unwrap(self.fn), self._lines or [])
        except CompilationError:
            original = None
        unchanged = original is not None and original.text == new_src
        self._source = original if unchanged else source.in_memory(new_src, f"edited {self.__name__}")
        self._tree = self.hash = None

    def parse(self) -> ast.Module:
        """The tree of `src`: a module that holds one function. It is shared, so leave it unchanged."""
        if self._tree is None:
            try:
                with default_environment():
                    self._tree = ast.parse(self.src)
            except SyntaxError as error:
                line = self.source.line + (error.lineno or 1) - 1
                span = Span(self.source.file, line, function=self.__name__)
                raise CompilationError(f"invalid syntax: {error.msg}", span) from None
        return self._tree

    def cell_of(self, name: str) -> CellType | None:
        """Where the closure holds `name`, if it does."""
        definition = inspect.unwrap(self.fn)
        free = definition.__code__.co_freevars
        return definition.__closure__[free.index(name)] if name in free else None

    def namespace_of(self, name: str) -> dict[str, Any]:
        """The globals, unless the closure has `name`."""
        try:
            return {name: cell.cell_contents} if (cell := self.cell_of(name)) else self.__globals__
        except ValueError:  # its variable is not bound yet
            return {}

    def __getstate__(self) -> dict[str, Any]:
        self.source  # noqa: B018  (read it while the file is at hand)
        return vars(self) | {"_lines": None, "_tree": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__module__}:{self.__qualname__})"


def is_stable(value: object) -> bool:
    """Whether a module, class or function is part of Python or of terrazzo, and so needs no hashing."""
    package = package_of(value)
    return package in sys.stdlib_module_names or package == "terrazzo"


def package_of(value: object) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return module.partition(".")[0]
