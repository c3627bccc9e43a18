"""A function of scalars whose types are settled: a ufunc's body for one dtype, or a formula's gradient."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo._ufunc.elements import Element
from terrazzo._ufunc.shortcut import Shortcuts
from terrazzo._ufunc.tracing import Traced, host_semantic, trace
from terrazzo.cache.keys import digest
from terrazzo.dependencies import recording
from terrazzo.errors import CompilationError, Span
from terrazzo.host.floating_point import default_environment
from terrazzo.host.locks import unforked
from terrazzo.language.function import DeviceFunction
from terrazzo.plugin import Options, Target
from terrazzo.runtime.arguments.validity import Validity
from terrazzo.runtime.compile.compiler import trimmed
from terrazzo.runtime.compile.fingerprint import ir_digest
from terrazzo.runtime.driver import make_backend

if TYPE_CHECKING:
    from terrazzo._ufunc.function import Ufunc
    from terrazzo.frontend import Semantic
    from terrazzo.runtime.kernel import CompiledKernel

#: Each ufunc by a name that changes with its bodies, which is what torch.compile guards on.
revisions: weakref.WeakValueDictionary[str, Ufunc] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Instance:
    """A body, and what a call has settled for it. `names` and `inputs` leave out the constexprs."""

    name: str
    body: DeviceFunction
    names: tuple[str, ...]
    inputs: tuple[Element, ...]
    constants: tuple[tuple[str, Any], ...]
    common: Element
    #: What the body's float literals and its quotients of integers are.
    floating: Element

    @property
    def span(self) -> Span:
        source = self.body.source
        return Span(source.file, source.line, source.indent, 999, self.body.__name__)


class Formula(abc.ABC):
    """An operand in memory is rounded to its one of `inputs`, and then widened to the type of computation."""

    name: str
    span: Span
    #: The same in every process, for as long as the formula means the same.
    key: str
    names: tuple[str, ...]
    inputs: tuple[Element, ...]
    results: tuple[Element, ...]

    def __init__(self) -> None:
        self.kernels: dict[Any, CompiledKernel] = {}
        #: For the calls that autograd and compiled graphs make.
        self.shortcuts = Shortcuts()
        self._gradients: dict[Any, Gradient] = {}

    @abc.abstractmethod
    def trace(self, caller: Semantic) -> Traced: ...

    def gradient(self, wanted: tuple[Element | None, ...], given: tuple[bool, ...]) -> Gradient:
        """`wanted` has the dtype of each input's gradient, and `given` says which results have one."""
        if (wanted, given) not in self._gradients:
            self._gradients[wanted, given] = Gradient(self, wanted, given)
        return self._gradients[wanted, given]


class Forward(Formula):
    """The body is traced once, so that every kernel and gradient of the formula comes from the same IR."""

    def __init__(self, instance: Instance, target: Target | None) -> None:
        super().__init__()
        self.name, self.span = instance.name, instance.span
        self.names, self.inputs = instance.names, instance.inputs
        backend = make_backend(target) if target else None
        options = backend.parse_options({}) if backend else Options.parse({})
        constants = [value for _, value in instance.constants]
        try:
            with unforked(), default_environment(), recording([instance.body, *constants]) as record:
                self._traced = trace(instance, host_semantic(options, backend))
                made = ir_digest(self._traced.function)
        except CompilationError as error:
            cause = error.__cause__ if knobs.compilation.front_end_debugging else None
            raise trimmed(error) from cause
        _, self.results, self.is_tuple = self._traced
        self.validity = Validity(record, {(k,): value for k, value in enumerate(constants)})
        self.key = f"{self.name}-{digest(made, self.names, repr(self.inputs), repr(self.results))}"

    def trace(self, caller: Semantic) -> Traced:
        return self._traced


class Gradient(Formula):
    """Takes the inputs of `primal` and then the gradients that are given, and gives those that are wanted."""

    def __init__(self, primal: Formula, wanted: Sequence[Element | None], given: Sequence[bool]) -> None:
        super().__init__()
        self._primal, self._wanted, self._given = primal, wanted, given
        self.name, self.span = f"{primal.name}_backward", primal.span
        seeds = tuple(compress(primal.results, given))
        self.names = (*primal.names, *(f"gradient.{len(primal.names) + k}" for k in range(len(seeds))))
        self.inputs = primal.inputs + seeds
        self.results = tuple(filter(None, wanted))
        choices = [element.name if element else "" for element in wanted]
        self.key = f"{primal.key} {','.join(choices)}:{''.join(str(int(each)) for each in given)}"

    def trace(self, caller: Semantic) -> Traced:
        from terrazzo._ufunc.tangents import gradient

        primal, wanted = self._primal, [element is not None for element in self._wanted]
        function = gradient(primal.trace(caller), primal.inputs, wanted, self._given, caller)
        # A real operand that promotion made complex has only the real part of its gradient.
        parts = iter(function.body.results)
        pairs = zip(compress(primal.inputs, wanted), self.results, strict=True)
        groups = [[next(parts) for _ in range(input.parts)][: result.parts] for input, result in pairs]
        function.body.results = [part for group in groups for part in group]
        return Traced(function, self.results, True)
