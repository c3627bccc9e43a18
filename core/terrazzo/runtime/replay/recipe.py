"""The instructions of a recipe, and recording one from a launch that the Python path has just made."""

from __future__ import annotations

import enum
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.host import cpython, environment
from terrazzo.language.core import dtype
from terrazzo.language.function import MISSING
from terrazzo.plugin import NativeEntry
from terrazzo.runtime.arguments.readers import ALIGNMENT, Spec
from terrazzo.runtime.binder import KernelParam
from terrazzo.runtime.driver import driver
from terrazzo.runtime.mode import mode_variables

if TYPE_CHECKING:
    from terrazzo.dependencies import Guards
    from terrazzo.runtime.autotuner import Autotuner, Config
    from terrazzo.runtime.jit import JITFunction
    from terrazzo.runtime.kernel import CompiledKernel

MAX_VALUES = 128
#: An instruction is its code and three operands, which are numbers or addresses of objects.
INSTRUCTION = struct.Struct("=4q")


class Code(enum.IntEnum):
    """A test that fails goes on to the next recipe. A null object stands for the current argument."""

    RECIPE = 0  # (length in bytes, positional count, keyword names): the call has this form
    ARGUMENT = enum.auto()  # (position, class): make it the current argument, and test its class
    EQUAL = enum.auto()  # (object, whether an equal one will do)
    ATTRIBUTE = enum.auto()  # (object, name, expected): the attribute is that very object
    ITEM = enum.auto()  # (dict, key, expected): likewise, or absent if `expected` is null
    RESULT = enum.auto()  # (function, expected): calling it gives that very object
    FIELD = enum.auto()  # (object, offset, mask): the number is these bits of a word of the object
    FOLLOW = enum.auto()  # (offset): the number is the word at this offset from the address that it was
    INTEGER = enum.auto()  # (): the number is the argument
    ADDRESS = enum.auto()  # (name): the number is what this method of the argument returns
    FLOAT = enum.auto()  # (): the number is the argument's bits as an f32
    SET = enum.auto()  # (number)
    IS = enum.auto()  # (number)
    FACTS = enum.auto()  # (mask, expected): the number's `Fact`s
    PUSH = enum.auto()  # (): pass the number to the kernel
    INDEX = enum.auto()  # (list, index, expected): the element is that very object
    ASSIGN = enum.auto()  # (dict, key, value)
    LAUNCH = enum.auto()  # (a `Launch` tuple, function, context)
    END = enum.auto()  # (): no recipe fits


class Fact(enum.IntFlag):
    FITS_I32 = 1
    IS_ONE = 2
    IS_ALIGNED = 4
    IS_ZERO = 8

    @staticmethod
    def of(number: int) -> Fact:
        tests = -(2**31) <= number < 2**31, number == 1, number % ALIGNMENT == 0, number == 0
        return Fact(sum(fact for fact, holds in zip(Fact, tests, strict=True) if holds))


class Launch(enum.IntEnum):
    """The items of the tuple that `Code.LAUNCH` is given."""

    KERNEL = 0
    SETTING = enum.auto()
    FAIL = enum.auto()
    DEFAULTS = enum.auto()  # the dict that a grid function is given, before the arguments are put in
    NAMES = enum.auto()  # the parameter's name for each argument of the call, or None


class Unsupported(Exception):
    """The launch has something that only the Python path handles."""


class Recipe:
    """Holds every object that its instructions point at."""

    def __init__(
        self,
        fn: JITFunction,
        kernel: CompiledKernel,
        entry: NativeEntry,
        call: tuple[Sequence[Any], Mapping[str, Any]],
        parts: Sequence[Any],
        home: Sequence[tuple[dict[Any, Any], Any]],
        tuning: tuple[Autotuner, Config, Any] | None = None,
    ) -> None:
        """`home` is the path of dict entries by which `fn` holds `kernel`.

        If the call was to an autotuner around `fn`, `tuning` has that, its choice, and the key for it.
        """
        args, kwargs = call
        self._objects: list[object] = []
        self._code: list[bytes] = []
        names = [*fn.arg_names[: len(args)], *kwargs]
        given = dict(zip(names, enumerate([*args, *kwargs.values()]), strict=False))
        if len(parts) > MAX_VALUES or any(param.kind is param.kind.VAR_POSITIONAL for param in fn.params):
            raise Unsupported
        defaults = {param.name: param.default if param.has_default else None for param in fn.params}
        if tuning:
            chosen = self._choice(*tuning, given)
            defaults |= {name: value for name, value in chosen.items() if name in defaults}
        for param, part in zip(fn.params, parts, strict=True):
            if param.name in given:
                self._argument(*given.pop(param.name), param, part)
            else:
                self._default(defaults[param.name], part)
        for position, option in given.values():
            self._argument(position, option, None, None)
        self._process(kernel)
        self._function(fn, kernel, home)
        if tuning:
            self._add(Code.ASSIGN, *map(self._keep, (vars(tuning[0]), "best_config", tuning[1])))
        known = tuple(name if name in defaults else None for name in names)
        launch = kernel, entry.setting, entry.fail, defaults, known
        self._add(Code.LAUNCH, self._keep(launch), entry.function, entry.context)
        length = INSTRUCTION.size * (len(self._code) + 1)
        keywords = self._keep(tuple(kwargs)) if kwargs else 0
        self.code = b"".join([INSTRUCTION.pack(Code.RECIPE, length, len(args), keywords), *self._code])

    def _keep(self, value: object) -> int:
        self._objects.append(value)
        return id(value)

    def _add(self, code: Code, a: int = 0, b: int = 0, c: int = 0) -> None:
        self._code.append(INSTRUCTION.pack(code, a, b, c))

    def _attribute(self, owner: object, name: str, of_argument: bool = False) -> Any:
        value = getattr(owner, name)
        holder = 0 if of_argument else self._keep(owner)
        self._add(Code.ATTRIBUTE, holder, self._keep(sys.intern(name)), self._keep(value))
        return value

    def _item(self, table: dict[Any, Any], key: object) -> None:
        self._add(
            Code.ITEM, self._keep(table), self._keep(key), self._keep(table[key]) if key in table else 0
        )

    def _result(self, function: Callable[[], object], expected: object) -> None:
        self._add(Code.RESULT, self._keep(function), self._keep(expected))

    def _empty(self, items: list[Any]) -> None:
        if items:
            raise Unsupported
        self._length(items)

    def _length(self, items: list[Any] | dict[Any, Any]) -> None:
        """Lists and dicts both start with it."""
        if type(items) not in (list, dict):
            raise Unsupported
        self._add(Code.FIELD, self._keep(items), cpython.LIST_LENGTH_OFFSET, -1)
        self._add(Code.IS, len(items))

    def _elements(self, items: list[Any] | tuple[Any, ...]) -> None:
        if not isinstance(items, tuple):
            self._length(items)
            for index, item in enumerate(items):
                self._add(Code.INDEX, self._keep(items), index, self._keep(item))

    def _push(self, number: int, facts: Fact) -> None:
        self._add(Code.FACTS, facts, Fact.of(number) & facts)
        self._add(Code.PUSH)

    def _default(self, value: Any, part: Any) -> None:
        if not isinstance(part, Spec):
            _require_immutable(value)
        elif (type(value), part.type) in ((int, "i32"), (bool, "u1")) and Fact.FITS_I32 in Fact.of(value):
            self._add(Code.SET, value)
            self._add(Code.PUSH)
        else:
            raise Unsupported

    def _argument(self, position: int, value: Any, param: KernelParam | None, part: Any) -> None:
        kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
        self._add(Code.ARGUMENT, position, self._keep(kind))
        if param is None or not isinstance(part, Spec):
            _require_immutable(value)
            self._add(Code.EQUAL, self._keep(value), kind in (int, str))
            return
        aligned = (
            Fact(0) if param.do_not_specialize or param.do_not_specialize_on_alignment else Fact.IS_ALIGNED
        )
        if kind is float and part.type == "fp32":
            self._add(Code.FLOAT)
            self._add(Code.PUSH)
        elif kind is bool and part.type == "u1":
            self._add(Code.INTEGER)
            self._add(Code.PUSH)
        elif kind is int and (part.type == "i64" or (part.type == "i32" and Fact.FITS_I32 in Fact.of(value))):
            if not -(2**63) <= value < 2**63:
                raise Unsupported
            self._add(Code.INTEGER)
            self._push(value, Fact.FITS_I32 | aligned | (Fact(0) if param.do_not_specialize else Fact.IS_ONE))
        elif not part.element:  # a tensor that an annotation has made a number is no address
            raise Unsupported
        elif torch and kind in (torch.Tensor, torch.nn.Parameter) and value.data_ptr():
            self._attribute(value, "dtype", of_argument=True)
            self._device(value)
            self._add(Code.ADDRESS, self._keep("data_ptr"))
            self._push(value.data_ptr(), Fact.IS_ZERO | aligned)
        elif numpy and kind is numpy.ndarray:
            self._attribute(value, "dtype", of_argument=True)
            self._add(Code.FIELD, 0, cpython.ARRAY_FLAGS_OFFSET, cpython.ARRAY_WRITEABLE)
            self._add(Code.IS, cpython.ARRAY_WRITEABLE * value.flags.writeable)
            self._add(Code.FIELD, 0, cpython.ARRAY_DATA_OFFSET, -1)
            self._push(cpython.array_address(value), aligned)
        else:
            raise Unsupported

    def _device(self, tensor: Any) -> None:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise Unsupported
        if hasattr(tensor, "_cdata"):
            self._dispatch_keys(tensor)
        else:
            self._attribute(tensor, "is_cpu" if tensor.is_cpu else "is_cuda", of_argument=True)
        if not tensor.is_cpu:
            self._add(Code.ADDRESS, self._keep("get_device"))
            self._add(Code.IS, tensor.get_device())

    def _dispatch_keys(self, tensor: Any) -> None:
        """These tell the kind of device and the lazy flags, for less than one call of a method would cost."""
        if (offsets := cpython.dispatch_key_offsets()) is None:
            raise Unsupported
        self._add(Code.FIELD, 0, offsets[0], -1)
        self._add(Code.FOLLOW, offsets[1])
        self._add(Code.IS, cpython.dispatch_keys(tensor))

    def _choice(
        self, tuner: Autotuner, config: Config, key: Any, given: Mapping[str, tuple[int, Any]]
    ) -> dict[str, Any]:
        """All that leads a tuner to its config, but the tensors' types. Returns the config's keywords."""
        if type(tuner.cache) is not dict:
            raise Unsupported
        if len(tuner.configs) == 1:
            self._elements(tuner.configs)
        else:
            for position, value in (given[name] for name in tuner.keys if name in given):
                _require_immutable(value)
                self._add(Code.ARGUMENT, position, self._keep(type(value)))
                self._add(Code.EQUAL, self._keep(value), True)
            if key not in tuner.cache:
                raise Unsupported
            self._length(tuner.configs)
            self._elements(tuner.keys)  # type: ignore[arg-type]
            self._item(tuner.cache, key)
        self._attribute(type(tuner), "run")
        for name in ("run", "fn", "configs", "keys", "cache"):
            self._item(vars(tuner), name)
        for table in (vars(config), config.kwargs):
            self._length(table)
            for name in table:
                self._item(table, name)
        for value in (keywords := config.all_kwargs()).values():
            _require_immutable(value)
        return keywords

    def _process(self, kernel: CompiledKernel) -> None:
        """All that the Python path looks at besides the arguments and the function."""
        self._result(environment.newest_variable, environment.newest_variable())
        for key in environment.variables_set(
            [*mode_variables(), *knobs.runtime.knob_descriptors["num_threads"].variables]
        ):
            self._item(environment.ENVIRONMENT, key)
        self._item(sys.modules, "torch")
        self._item(vars(knobs), "runtime")
        self._attribute(knobs.base_knobs, "version")
        self._attribute(driver, "_active")
        for name in ("launch_enter_hook", "launch_exit_hook"):
            self._empty(self._attribute(self._attribute(knobs.runtime, name), "calls"))
        self._attribute(kernel, "module")

    def _function(
        self, fn: JITFunction, kernel: CompiledKernel, home: Sequence[tuple[dict[Any, Any], Any]]
    ) -> None:
        self._empty(self._attribute(fn, "pre_run_hooks"))
        self._attribute(type(fn), "run")
        for name in ("run", "debug", "device_caches"):
            self._item(vars(fn), name)
        for table, key in home:
            self._item(table, key)
        self._guards(kernel.validity.guards)

    def _guards(self, guards: Guards) -> None:
        """These expect what the front end read, which need not be what is there now."""
        for table, key, value in guards.entries.values():
            expected = 0 if value is MISSING else self._keep(value)
            self._add(Code.ITEM, self._keep(table), self._keep(sys.intern(key)), expected)
        for owner, name, value in guards.attributes.values():
            self._add(Code.ATTRIBUTE, *map(self._keep, (owner, sys.intern(name), value)))
        if guards.probes:
            self._result(guards.probes_hold, True)


def _require_immutable(value: object) -> None:
    """Then being the same object means having the same value."""
    if type(value) not in (bool, int, float, str, type(None), dtype):
        raise Unsupported
