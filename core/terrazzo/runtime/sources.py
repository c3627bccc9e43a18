"""What `compile` starts from: a kernel with the types of its arguments, or a file of IR."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from terrazzo import language as tl
from terrazzo.cache.keys import digest
from terrazzo.errors import CompilationError, IRError, Span
from terrazzo.language.function import DeviceFunction
from terrazzo.runtime.arguments.constants import constant_key
from terrazzo.runtime.arguments.paths import Path, like_tuple

if TYPE_CHECKING:
    from terrazzo import ir
    from terrazzo.plugin import Backend, Options

DIVISIBILITY = "tt.divisibility"


class ASTSource:
    """A kernel, specialised.

    `signature` maps each parameter's name to a type such as "*fp32", to "constexpr", or to a tuple of those.
    `constexprs` maps a name, or a path of indices, to a value. `attrs` maps a path to a list of facts, as
    in `{(0,): [["tt.divisibility", 16]]}`.
    """

    ext = "ttir"

    def __init__(
        self,
        fn: Any,
        signature: Mapping[str, Any],
        constexprs: Mapping[Any, Any] | None = None,
        attrs: Mapping[Any, Sequence[Sequence[Any]]] | None = None,
    ) -> None:
        if not isinstance(fn, DeviceFunction):
            raise TypeError(f"ASTSource needs a function decorated with @jit, not {fn!r}")
        self.fn: Any = fn
        self.name: str = fn.__name__
        if not isinstance(signature, Mapping) or not all(isinstance(name, str) for name in signature):
            raise TypeError(f"the signature of {self.name} must be a dict whose keys are parameters' names")
        self.signature = dict(signature)
        if not isinstance(constexprs or {}, Mapping) or not isinstance(attrs or {}, Mapping):
            raise TypeError(f"the constexprs and attrs of {self.name} must be dicts, by name or by path")
        self.constants = {self._path(key): value for key, value in (constexprs or {}).items()}
        for path in self.constants:
            if not path or path[0] not in range(len(fn.arg_names)):
                raise ValueError(f"{self.name} has no parameter at {path}, which constexprs names")
        self.attrs = {self._path(key): facts for key, facts in (attrs or {}).items()}
        for index, (name, parameter) in enumerate(fn.signature.parameters.items()):
            is_open = self.signature.get(name, "constexpr") == "constexpr" and (index,) not in self.constants
            if is_open and parameter.default is not parameter.empty:
                self.constants[index,] = parameter.default

    def _path(self, key: str | int | Path) -> Path:
        if isinstance(key, str):
            if key not in self.fn.arg_names:
                raise ValueError(f"{self.name} has no parameter named {key!r}")
            return (self.fn.arg_names.index(key),)
        return (key,) if isinstance(key, int) else tuple(key)

    @property
    def arg_names(self) -> list[str]:
        return self.fn.arg_names

    @property
    def file(self) -> str:
        return self.fn.source.file

    def types(self) -> list[Any]:
        """Each parameter's entry in the signature, with "constexpr" wherever a constant is given."""

        def resolve(entry: Any, path: Path) -> Any:
            if path in self.constants:
                return "constexpr"
            if isinstance(entry, tuple | list):
                return like_tuple(type(entry), [resolve(item, (*path, i)) for i, item in enumerate(entry)])
            if entry in (None, "constexpr"):
                lack = "a type in the signature" if entry is None else "a value in constexprs"
                raise ValueError(f"the parameter {self.arg_names[path[0]]!r} of {self.name} needs {lack}")
            return entry

        return [resolve(self.signature.get(name), (index,)) for index, name in enumerate(self.arg_names)]

    def divisibility(self) -> dict[Path, int]:
        try:
            facts = [(path, fact) for path, facts in sorted(self.attrs.items()) for fact in facts]
            stated = {path: operator.index(fact[1]) for path, fact in facts if fact[0] == DIVISIBILITY}
        except (TypeError, LookupError):
            example = {(0,): [[DIVISIBILITY, 16]]}
            raise TypeError(f"the attrs of {self.name} must be like {example}, not {self.attrs}") from None
        return {path: divisor for path, divisor in stated.items() if path not in self.constants}

    def kernel_name(self) -> str:
        """The name of the compiled kernel, which `@jit(repr=...)` may make from the specialisation."""
        if not hasattr(self.fn, "repr"):
            return self.name
        constants = {
            self.arg_names[path[0]]: value for path, value in self.constants.items() if len(path) == 1
        }
        text = self.fn.repr(SimpleNamespace(constants=constants, signature=self.signature))
        return str(text).rpartition(".")[2] or self.name

    def specialization(self) -> str:
        """The types, constants and facts as text."""
        constants = [(path, constant_key(self.constants[path])) for path in sorted(self.constants)]
        return f"{constant_key(self.types())} {constants} {self.divisibility()}"

    def hash(self) -> str:
        return digest(self.fn.cache_key, self.kernel_name(), self.specialization())

    def key(self) -> str:
        """Covers what `build` is given. What it goes on to read from `roots` is for a `Record` to tell."""
        return digest(self.fn.src, self.fn.source.line, self.kernel_name(), self.specialization())

    def roots(self) -> list[Any]:
        return [self.fn, *(self.constants[path] for path in sorted(self.constants))]

    def build(self, options: Options, backend: Backend | None) -> ir.Function:
        """Run the front end, for a back end or else for the interpreter."""
        from terrazzo.frontend import build_function

        for param in getattr(self.fn, "params", ()):
            if param.is_constexpr and (param.do_not_specialize or param.do_not_specialize_on_alignment):
                raise CompilationError(
                    f"{param.name} marked as constexpr and listed in do_not_specialize (or its "
                    "alignment form). Each value of a constexpr has its own kernel, so drop one of the two",
                    Span(self.file, self.fn.source.line, self.fn.source.indent, function=self.name),
                )

        def language_type(entry: Any, path: Path) -> Any:
            if path in self.constants:
                return tl.core.constexpr_type(self.constants[path])
            if isinstance(entry, tuple):
                items = [language_type(item, (*path, index)) for index, item in enumerate(entry)]
                return tl.tuple_type(items, getattr(entry, "_fields", None))
            try:
                return tl.str_to_ty(entry)
            except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
                name = self.arg_names[path[0]]
                raise ValueError(f"the parameter {name!r} of {self.name} has no type {entry!r}") from None

        context: dict[str, Any] = {"interpreting": True}
        if backend is not None:
            context = {
                "target": backend.target,
                "capabilities": backend.capabilities,
                "semantic_class": backend.semantic_class(),
            }
        types = [language_type(entry, (index,)) for index, entry in enumerate(self.types())]
        facts = self.divisibility()
        return build_function(
            self.fn, types, name=self.kernel_name(), divisibility=facts, options=options, **context
        )


class IRSource:
    """A file that holds a kernel's `asm["ttir"]`, perhaps edited."""

    ext = "ttir"

    def __init__(self, path: str | os.PathLike[str], context: object = None, backend: object = None) -> None:
        self.path = self.file = os.fspath(path)
        if not self.path.endswith(f".{self.ext}"):
            raise ValueError(
                f"cannot compile {self.path!r}: only a .ttir file describes a whole kernel. "
                "To replace a later stage, use TERRAZZO_KERNEL_OVERRIDE or the option ir_override"
            )
        with open(self.path, "rb") as file:
            self.src = file.read()
        function = self.build()
        self.name = function.name
        self.arg_names = [parameter.name for parameter in function.parameters]
        self._types = [signature_name(argument.dtype.name) for argument in function.body.args]
        self.signature = dict(zip(self.arg_names, self._types, strict=True))
        self.constants: dict[Path, Any] = {}
        self._divisibility: dict[Path, int] = {
            (i,): parameter.divisibility for i, parameter in enumerate(function.parameters)
        }

    def types(self) -> list[Any]:
        return self._types

    def divisibility(self) -> dict[Path, int]:
        return self._divisibility

    def kernel_name(self) -> str:
        return self.name

    def hash(self) -> str:
        return digest(self.src)

    def key(self) -> str:
        return self.hash()

    def roots(self) -> list[Any]:
        return []

    def build(self, options: Options | None = None, backend: Backend | None = None) -> ir.Function:
        return parse_file(self.src, self.path)


Source = ASTSource | IRSource


def parse_file(content: bytes, path: str) -> ir.Function:
    from terrazzo import ir

    try:
        function = ir.parse(content.decode())
        ir.verify(function)
    except (IRError, UnicodeDecodeError) as error:
        raise IRError(f"{path} does not hold valid IR: {error}") from None
    return function


def signature_name(ir_name: str) -> str:
    """`*fp32` for the IR's `*f32`."""
    element = ir_name.lstrip("*")
    spelt = "u1" if element == "i1" else f"fp{element[1:]}" if element[0] == "f" else element
    return ir_name.removesuffix(element) + spelt
