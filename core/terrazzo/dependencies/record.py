"""The front end's reads of Python's state: making them, noting them, and making them again."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import enum
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo.dependencies.guards import NEVER, Guards
from terrazzo.dependencies.origins import LITERALS, library_name, opens_files, package_of
from terrazzo.language.builtins.core import active_semantic, is_builtin
from terrazzo.language.function import MISSING, DeviceFunction, SourceFunction
from terrazzo.language.tile import tensor
from terrazzo.language.types import base_type, dtype
from terrazzo.language.values import base_value, composite, constexpr, unwrap

if TYPE_CHECKING:
    from terrazzo.dependencies.calls import Call, Calls

_VALUES = (*LITERALS, base_value, base_type)


class Step(NamedTuple):
    """One read: the method of `Record` that made it, the number of the object read, and what was found."""

    method: str
    owner: int
    name: str
    found: str


class Record:
    """Functions and modules are numbered as they are met, so that a step means the same in every process.

    Text can stand for them, for plain data, and for terrazzo's own builtins. Any other object is opaque:
    Python code may run on it that the front end does not see, and then the steps do not tell the whole story.
    """

    def __init__(self, roots: Sequence[Any] = ()) -> None:
        """`roots` are what the front end is given: the kernel and its constexpr arguments."""
        self.guards = Guards()
        #: Each global that holds plain data, by its name and its namespace's id: its value and the namespace.
        #: A closure's constexpr has a namespace of its own.
        self.constants: dict[tuple[str, int], tuple[Any, dict[str, Any]]] = {}
        #: Set by `finish`, if plain Python was called on compile-time values.
        self.calls: Calls | None = None
        self._steps: dict[tuple[str, int, str], str] = {}
        self._numbered: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._opaque: dict[int, Any] = {}
        #: The attributes that were read from opaque objects, and the texts that plain Python was given.
        self._names: set[str] = set()
        self._calls: dict[tuple[Any, ...], Call] = {}
        #: Python that builds IR, and so cannot be called again, and its arguments, each by its id.
        self._builders: dict[int, Any] = {}
        self._steps["roots", 0, ""] = self._describe(tuple(roots))

    @property
    def steps(self) -> list[Step] | None:
        """All that was read, unless some of it was opaque."""
        return None if self._opaque else [Step(*read, found) for read, found in self._steps.items()]

    def replay(self, steps: Iterable[Sequence[Any]]) -> bool:
        """Make the reads of another record with these roots, and tell whether each finds the same."""
        readers: dict[str, Callable[[Any, str], Any]] = {
            "name": self.name,
            "attribute": self.attribute,
            "member": lambda _, name: self.member(name),
            "body": lambda function, _: self.body(function),
        }
        for method, owner, name, found in steps:
            if (method, owner, name) not in self._steps:
                with contextlib.suppress(Exception):  # the front end will meet it too, and report it
                    readers[method](self._numbered[owner], name)
            if self._steps.get((method, owner, name)) != found:
                return False
        return not self._opaque

    def name(self, function: SourceFunction, name: str) -> Any:
        """What a name that is not local means in `function`, or `MISSING`."""
        if function.is_library:
            return function.lookup(name)
        if cell := function.cell_of(name):
            value = function.lookup(name)
            self.guards.attribute(cell, "cell_contents", value)
            if isinstance(value, constexpr) and _is_plain(value):  # the variable may be bound again
                self.constants[name, id(cell)] = constexpr(value), {name: value}
        elif (value := self.guards.entry(function.__globals__, name)) is MISSING:
            value = getattr(builtins, name, MISSING)
        elif _is_plain(value):
            frozen = constexpr(value) if isinstance(value, constexpr) else value
            self.constants[name, id(function.__globals__)] = frozen, function.__globals__
        return self._note("name", function, name, value)

    def attribute(self, owner: Any, name: str) -> Any:
        """`getattr`, which raises as usual."""
        if isinstance(owner, _VALUES) and id(owner) not in self._opaque:
            if isinstance(owner, tensor) and hasattr(tensor, name):
                self.member(name)
            self._names.add(name)  # an aggregate's class has the user's members
            return getattr(owner, name)
        value = MISSING
        try:
            value = getattr(owner, name)
        finally:
            if isinstance(owner, ModuleType) and name in vars(owner):
                self.guards.entry(vars(owner), name)
            elif isinstance(value, MethodType):  # each read makes another
                self._names.add(name)
            else:
                self.guards.attribute(owner, name, value)
            self._note("attribute", owner, name, value)
        return value

    def member(self, name: str) -> None:
        """Note a use of a method or a property of tensors, which a program may have replaced."""
        member = self.guards.watch(tensor, name)
        code = member.fget if isinstance(member, property) else member
        if isinstance(code, FunctionType) and code.__module__.startswith("terrazzo."):
            self._steps["member", 0, name] = code.__qualname__
        else:
            self._steps["member", 0, name] = self._describe(member)

    def body(self, function: DeviceFunction) -> None:
        """Note that `function` is inlined."""
        if not function.is_library:
            text, _, line, indent = function.source
            self.guards.entry(vars(function), "_source")
            parameters = function.signature.parameters.values()
            defaults = tuple(each.default for each in parameters if each.default is not each.empty)
            digest = hashlib.sha256(text.encode()).hexdigest()
            self._note("body", function, "", (digest, line, indent, function.noinline, defaults))

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call plain Python."""
        if _reads_attribute(function) and len(args) > 1 and isinstance(args[1], str):
            with contextlib.suppress(AttributeError):
                self.attribute(args[0], args[1])
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        given = [getattr(function, "__self__", None), *args, *kwargs.values()]
        is_method_of_value = given[0] is not None and isinstance(given[0], _VALUES)
        is_library = is_method_of_value or library_name(function)
        if not is_library or any(isinstance(each, ModuleType) for each in args):
            self._describe(result)
            if any(map(_is_run_time, given)):
                self.hand_over(function, given)
            else:
                from terrazzo.dependencies.calls import Call

                self._expose(function, given)
                key = id(function), *kwargs, *(repr(x) if _is_plain(x) else id(x) for x in given)
                self._calls.setdefault(
                    key, Call(function, args, kwargs, active_semantic.get().target, result)
                )
        return result

    def hand_over(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Note that the user's Python builds IR from these arguments."""
        self._builders |= {id(each): each for each in map(unwrap, (function, *arguments))}
        self._expose(function, arguments)

    def _expose(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """`function` runs unseen, and may use a text among its arguments as an attribute's name."""
        self._opaque[id(function)] = function
        self._names.update(text for text in map(unwrap, arguments) if isinstance(text, str))

    def finish(self) -> None:
        """Guard what opaque objects lead to, and the results of calls."""
        if not self._opaque:
            return
        from terrazzo.dependencies.calls import Calls
        from terrazzo.dependencies.reach import Reach

        known = [each for each in (*self._numbered, *self._opaque.values()) if not _name_of(each)]
        authors = [each for each in known if isinstance(each, SourceFunction) or is_builtin(each)]
        packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in authors}
        called = {id(call.function) for call in self._calls.values()} - self._builders.keys()
        known = [each for each in known if id(each) not in called]
        reach = Reach(self.guards, packages).search(filter(_is_namespace, known))
        reach.follow([*itertools.filterfalse(_is_namespace, known), *self._builders.values()], self._names)
        if any(
            map(opens_files, Reach(Guards(), packages).follow(self._builders.values(), self._names).reached)
        ):
            self.guards.update(NEVER)  # a builtin cannot be called again but by the front end
        if self._calls:
            self.calls = Calls(self._calls.values(), self.guards, packages, self._names)
            self.calls.guard(self.guards)

    def _note(self, method: str, owner: Any, name: str, value: Any) -> Any:
        if id(owner) not in self._numbers:
            self._opaque[id(owner)] = owner
        found = self._describe(value)
        if self._steps.setdefault((method, self._numbers.get(id(owner), -1), name), found) != found:
            self._opaque[id(owner)] = owner  # it changed between two reads
        return value

    def _describe(self, value: Any) -> str:
        if value is MISSING:
            return "missing"
        if type(value) in LITERALS or isinstance(value, dtype):
            return repr(value)
        if type(value) is constexpr:
            return f"constexpr({self._describe(self.guards.entry(vars(value), 'value'))})"
        if isinstance(value, tuple) or type(value) is list:
            items = value if isinstance(value, tuple) else self.guards.contents(value, iter)
            return f"{getattr(value, '_fields', '')}({', '.join(map(self._describe, items))})"
        if isinstance(value, ModuleType):
            return f"module {value.__name__} {self._number(value)}"
        if isinstance(value, enum.Enum) and package_of(value) == "terrazzo":
            return repr(value)
        if name := _name_of(value):
            return f"{name} {self._number(value)}"
        if isinstance(value, DeviceFunction):
            return f"function {value.__module__}.{value.__qualname__} {self._number(value)}"
        if not _is_run_time(value):
            self._opaque[id(value)] = value
        return "opaque"

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbered)
            self._numbered.append(value)
        return self._numbers[id(value)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, constexpr):
        return _is_plain(value.value)
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, (*LITERALS, dtype))


def _is_namespace(value: Any) -> bool:
    """Whether it is a class on which, short of a call, the front end can only read attributes."""
    return (
        type(value) is type and not issubclass(value, base_value) and not hasattr(value, "__class_getitem__")
    )


def _is_run_time(value: Any) -> bool:
    """Whether it is, or holds, a value of the IR."""
    return (
        any(map(_is_run_time, value._parts())) if isinstance(value, composite) else isinstance(value, tensor)
    )


def _name_of(value: Any) -> str | None:
    return value.__name__ if _reads_attribute(value) else library_name(value)


def _reads_attribute(function: Any) -> bool:
    return function is getattr or function is hasattr


_active: contextvars.ContextVar[Record | None] = contextvars.ContextVar("active_record", default=None)


def active_record() -> Record:
    """The record that this thread is making, or else one that nobody keeps."""
    return _active.get() or Record()


@contextlib.contextmanager
def recording(roots: Sequence[Any] = ()) -> Iterator[Record]:
    token = _active.set(record := Record(roots))
    try:
        yield record
    finally:
        _active.reset(token)
    record.finish()
