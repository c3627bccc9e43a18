"""One launch in a graph: all of it that the graph cannot hold, and how to run it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._sympy.symbol import SymT, symbol_is_type

from terrazzo.errors import TerrazzoError
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.paths import like_tuple
from terrazzo.runtime.autotuner import Autotuner
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.torch.releases import size_hint
from terrazzo.runtime.torch.tracing import (
    ANY_NUMBER,
    Forecast,
    TensorToCome,
    UncheckedDescriptor,
    descriptor_to_come,
    innermost,
)
from terrazzo.runtime.tuning.heuristics import Heuristics, layers

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: What graphs name by position in this list, since they cannot hold it.
held: list[Any] = []


def hold(value: Any) -> int:
    held.append(value)
    return len(held) - 1


def settings(kernel: Any, named: dict[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """For each way that a launch can be tuned, the configs' keywords and all of the kernel's arguments.

    Dynamo traces this.
    """
    if isinstance(kernel, JITFunction):
        return [
            ({}, {**{param.name: param.default for param in kernel.params if param.has_default}, **named})
        ]
    if isinstance(kernel, Autotuner):
        return [
            ({**config.all_kwargs(), **chosen}, meta)
            for config in kernel.configs
            for chosen, meta in settings(kernel.fn, {**named, **config.all_kwargs()})
        ]
    if isinstance(kernel, Heuristics):
        named = dict(named)
        for name, rule in kernel.values.items():
            named[name] = rule(named)
    return settings(kernel.fn, named)


class Instance:
    """`Instance(kind, attributes)` makes an object of that class again, without running its `__init__`."""

    def __new__(cls, kind: type, attributes: dict[str, Any]) -> Any:
        instance: Any = object.__new__(kind)
        for name, value in attributes.items():
            object.__setattr__(instance, name, value)  # the class may be frozen
        return instance


class Site:
    """The arguments are flattened to leaves, which are tensors, numbers and other literals.

    An argument's form says how to make it again. It is the position of a leaf, `[i]` for `held[i]` itself, or
    `[i, forms]` for an instance of the class `held[i]` with those parts.
    """

    def __init__(self, kernel: Any, positional: int) -> None:
        self.kernel, self.function = kernel, innermost(kernel)
        self._positional = positional
        self._floats: list[int] = []
        self.is_settled = False

    def settle(
        self, forms: dict[str, Any], leaves: Sequence[Any], strides: Sequence[Any], grids: list[Any]
    ) -> None:
        """Learn what the launch may do, from the leaves of its first trace."""
        self._forms, self._rank = dict(forms), len(grids[0])
        self._has_several_grids = len(grids) > 1
        variables = [param.name for param in self.function.params if not param.is_constexpr]
        #: The positions of the leaves that the graph supplies. It is specialised on the others.
        self.tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.symbols = [at for at in self._leaves_of(variables) if isinstance(leaves[at], SYMBOLS)]
        self._flags = [at for at in self.symbols if isinstance(leaves[at], torch.SymBool)]
        supplied = self.tensors + self.symbols
        self._constants = {at: _fixed(leaf) for at, leaf in enumerate(leaves) if at not in supplied}
        tensors, numbers = [leaves[at] for at in self.tensors], self.numbers(leaves)
        #: For each tensor, whether Dynamo knows its strides. It misses those that `t_` and its like set.
        self.knows_strides = [*map(has_strides, tensors, strides)]
        #: For each tensor, how its base's axes lie in memory, where autograd knows the base.
        self.axis_orders = [axis_order(each if each._base is None else each._base) for each in tensors]

        named = self._compile(f"{{{self._spell_keywords(self._forms)}}}", _unchecked)(tensors, numbers)
        ways = settings(self.kernel, named)
        self._configs = [config for config, _ in ways]
        examples = [{name: _example(meta[name], name in variables) for name in meta} for _, meta in ways]
        self.forecast = Forecast(self.function, examples)
        self.effects = self.forecast.effects
        written = set(self._leaves_of({*self.effects.written, *_reset_by_tuning(self.kernel)}))
        if _runs_unknown_code(self.kernel):
            written |= {at for at in self.tensors if not is_expanded(leaves[at])}
        #: For each tensor, whether the launch may write its storage.
        self.writes = [at in written for at in self.tensors]
        self._carry_floats(leaves)
        #: `run(tensors, numbers)`. The numbers begin with the symbols, then one grid or one for each config.
        self.run = self._compile(self._spell_launch(), _make)
        self.is_settled = True

    def _carry_floats(self, leaves: Sequence[Any]) -> None:
        """PyTorch specialises a graph on a float input unless only tensor arithmetic uses it.

        So from here on, each such leaf is a tensor that the launch only reads. A CUDA graph would keep
        the value that it was recorded with, so a launch on a GPU stays specialised.
        """
        if any(leaves[at].device.type != "cpu" for at in self.tensors):
            return
        self._floats = [at for at in self.symbols if _is_of_float_inputs(leaves[at])]
        self.symbols = [at for at in self.symbols if at not in self._floats]
        for at in self._floats:
            self.tensors.append(at)
            self.writes.append(False)
            self.knows_strides.append(False)
            self.axis_orders.append(())

    def tensors_among(self, leaves: Sequence[Any]) -> list[Any]:
        return [_as_tensor(leaves[at]) if at in self._floats else leaves[at] for at in self.tensors]

    def numbers(self, leaves: Sequence[Any]) -> list[Any]:
        """The symbols among the leaves. Inductor cannot pass an operator a bool, so each is 0 or 1."""
        return [torch.sym_ite(leaves[at], 1, 0) if at in self._flags else leaves[at] for at in self.symbols]

    def _leaves_of(self, names: Any) -> list[int]:
        return [at for name, form in self._forms.items() if name in names for at in _positions(form)]

    def _compile(self, expression: str, make: Any) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        """Generated code, since walking the forms would cost several times as much as the launch."""
        scope = {"site": self, "held": held, "constants": self._constants, "make": make}
        return eval(f"lambda tensors, numbers: {expression}", scope)

    def _spell_launch(self) -> str:
        names, first = [*self._forms], len(self.symbols)
        grid = f"tuple(numbers[{first}:{first + self._rank}])"
        if self._has_several_grids:
            grid = f"lambda meta: site._grid(numbers[{first}:], meta)"
        positional = "".join(f"{self._spell(self._forms[name])}, " for name in names[: self._positional])
        return f"site.kernel[{grid}]({positional}**{{{self._spell_keywords(names[self._positional :])}}})"

    def _spell_keywords(self, names: Iterable[str]) -> str:
        return ", ".join(f"{name!r}: {self._spell(self._forms[name])}" for name in names)

    def _spell(self, form: Any) -> str:
        if form in self.tensors:
            return f"tensors[{self.tensors.index(form)}]" + ".item()" * (form in self._floats)
        if form in self.symbols:
            return f"numbers[{self.symbols.index(form)}]" + " != 0" * (form in self._flags)
        if isinstance(form, int):
            return f"constants[{form}]"
        if len(form) == 1:
            return f"held[{form[0]}]"
        return f"make(held[{form[0]}], [{', '.join(map(self._spell, form[1]))}])"

    def _grid(self, extents: Sequence[int], meta: dict[str, Any]) -> tuple[int, ...]:
        for at, config in enumerate(self._configs):
            if all(meta.get(name, value) == value for name, value in config.items()):
                return tuple(extents[at * self._rank : (at + 1) * self._rank])
        raise TerrazzoError(
            f"under torch.compile, the grid of {self.function.__name__} is known only for the configs that "
            "`autotune` was given, and this launch has another. Add that config to them"
        )


def has_strides(tensor: Any, strides: Sequence[Any]) -> bool:
    """Judged by the sizes that are being traced, and with no guard."""
    shape, actual, wanted = ([*map(size_hint, each)] for each in (tensor.shape, tensor.stride(), strides))
    axes = zip(shape, actual, wanted, strict=False)
    return len(actual) == len(wanted) and all(size < 2 or a == b for size, a, b in axes)


def axis_order(tensor: Any) -> tuple[int, ...]:
    """The axes, from that with the longest stride on."""
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -size_hint(tensor.stride(axis))))


def is_expanded(tensor: Any) -> bool:
    return any(type(stride) is int and stride == 0 for stride in tensor.stride())


def _is_of_float_inputs(number: Any) -> bool:
    symbols = number.node.expr.free_symbols if isinstance(number, torch.SymFloat) else ()
    return bool(symbols) and all(symbol_is_type(symbol, SymT.FLOAT) for symbol in symbols)


def _as_tensor(number: Any) -> Any:
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _positions(form: Any) -> Iterator[int]:
    if isinstance(form, int):
        yield form
    elif len(form) == 2:
        for part in form[1]:
            yield from _positions(part)


def _make(kind: type, parts: list[Any]) -> Any:
    return kind(parts) if issubclass(kind, tuple | list) and not hasattr(kind, "_fields") else kind(*parts)


def _unchecked(kind: type, parts: list[Any]) -> Any:
    return _make(UncheckedDescriptor if kind is TensorDescriptor else kind, parts)


def _fixed(value: Any) -> Any:
    """A symbol's present value, which the graph is then specialised on."""
    return value.node.pytype(value) if isinstance(value, SYMBOLS) else value


def _example(value: Any, is_variable: bool) -> Any:
    """An argument that specialises a kernel no further than what `value` stands for would."""
    if isinstance(value, torch.Tensor):
        return TensorToCome(value.dtype, value.device)
    if isinstance(value, TensorDescriptor):
        return descriptor_to_come(_example(value.base, True), [*map(_fixed, value.block_shape)])
    if isinstance(value, tuple):
        return like_tuple(type(value), [_example(item, is_variable) for item in value])
    return ANY_NUMBER[value.node.pytype] if isinstance(value, SYMBOLS) and is_variable else _fixed(value)


def _reset_by_tuning(kernel: Any) -> list[str]:
    return [name for layer in layers(kernel) if isinstance(layer, Autotuner) for name in layer.reset_to_zero]


def _runs_unknown_code(kernel: Any) -> bool:
    """Whether a hook or a subclass is given the arguments, and so may write to any."""
    run = type(kernel).run
    if isinstance(kernel, JITFunction):
        return run is not JITFunction.run or bool(kernel.pre_run_hooks)
    if run is Autotuner.run:
        hooks = [kernel.user_defined_pre_hook, kernel.user_defined_post_hook]
        return any(hooks + [config.pre_hook for config in kernel.configs]) or _runs_unknown_code(kernel.fn)
    return run is not Heuristics.run or _runs_unknown_code(kernel.fn)
