"""A knob is a descriptor that reads the environment; a group is an object that has knobs."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar, overload

from terrazzo.knobs.environment import are_unset, encoded

T = TypeVar("T")
Group = TypeVar("Group", bound="base_knobs")


class Env:
    """The type of `knobs.env`. Assigning that to a knob makes it read the environment again."""


env = Env()

#: While a compilation runs, the values that went into its cache key. See `knobs.pinned`.
pinned_values: contextvars.ContextVar[Mapping[env_base, Any] | None] = contextvars.ContextVar(
    "pinned_values", default=None
)


def _write_variables(values: Mapping[str, str | None]) -> None:
    for variable, text in values.items():
        if text is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = text


class env_base(Generic[T]):
    """One knob. `key` is its variable, such as TRITON_DEBUG; TERRAZZO_DEBUG is read before that.

    A knob that `affects_code` is part of cache keys, and goes with a compilation to another process.
    An `inert` one is accepted for the sake of existing programs, and does nothing.
    """

    #: What the knob accepts, in words that complete "expected ...".
    accepts = "text"

    def __init__(
        self, key: str, default: Any = None, *, doc: str = "", affects_code: bool = False, inert: bool = False
    ) -> None:
        self.key = key
        self.variables = tuple(
            dict.fromkeys([f"TERRAZZO_{key.removeprefix('TRITON_').removeprefix('TERRAZZO_')}", key])
        )
        self.encoded_variables = encoded(self.variables)
        self.default = default
        self.doc = doc
        self.affects_code = affects_code
        self.inert = inert

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def convert(self, value: Any) -> T:
        """The knob's value for a variable's text or for what code assigned. Raises if it does not fit."""
        raise NotImplementedError

    def to_text(self, value: T) -> str | None:
        """What the variable must hold to give `value` in a child process."""
        return None if value is None else str(int(value) if isinstance(value, bool) else value)

    def default_in(self, group: base_knobs) -> T:
        return self.default

    def origin_in(self, group: base_knobs) -> str:
        """Where the value comes from: "code", a variable's name, or "default"."""
        if self.name in vars(group):
            return "code"
        return next((variable for variable in self.variables if os.environ.get(variable)), "default")

    @overload
    def __get__(self, group: None, owner: type | None = None) -> env_base[T]: ...
    @overload
    def __get__(self, group: base_knobs, owner: type | None = None) -> T: ...
    def __get__(self, group: base_knobs | None, owner: type | None = None) -> Any:
        if group is None:
            return self
        if self.affects_code and (pinned := pinned_values.get()) is not None:
            return pinned[self] if self in pinned else self.default_in(group)
        if self.name in vars(group):
            return vars(group)[self.name]
        for variable in () if are_unset(self.encoded_variables) else self.variables:
            if text := os.environ.get(variable):
                return self._checked(text, variable)
        return self.default_in(group)

    def __set__(self, group: base_knobs, value: Any) -> None:
        if isinstance(value, Env):
            return self.__delete__(group)
        if value is not None or self.default_in(group) is not None:
            value = self._checked(value, f"the knob {self.name} ({self.variables[0]})")
        vars(group)[self.name] = value
        base_knobs.version += 1
        if sys.modules["terrazzo.knobs"].propagate_env:
            before = self._restorable(group) or self._read_variables()
            _write_variables(dict.fromkeys(self.variables) | {self.key: self.to_text(value)})
            group._displaced[self.name] = (before, self._read_variables())

    def __delete__(self, group: base_knobs) -> None:
        _write_variables(self._restorable(group) or {})
        group._displaced.pop(self.name, None)
        vars(group).pop(self.name, None)
        base_knobs.version += 1

    def _checked(self, value: Any, source: str) -> T:
        try:
            return self.convert(value)
        except (TypeError, ValueError, LookupError, ImportError, AttributeError, OverflowError) as error:
            detail = f" ({error})" if isinstance(error, ImportError | AttributeError) else ""
            raise ValueError(f"{source} cannot be {value!r}: expected {self.accepts}{detail}") from None

    def _read_variables(self) -> dict[str, str | None]:
        return {variable: os.environ.get(variable) for variable in self.variables}

    def _restorable(self, group: base_knobs) -> dict[str, str | None] | None:
        """What the variables held before code set the knob, unless someone has changed them since."""
        before, written = group._displaced.get(self.name, (None, None))
        return before if written == self._read_variables() else None


class HookChain:
    """Functions that are called in turn with the same arguments. An empty chain is false."""

    def __init__(self, reversed: bool = False) -> None:
        self.reversed = reversed
        # Replaced, never changed, so that a hook may add or remove hooks while the chain runs.
        self.calls: list[Callable[..., Any]] = []

    def add(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise TypeError(f"a hook must be callable, and {func!r} is not")
        if func not in self.calls:
            self.calls = [*self.calls, func]

    def remove(self, func: Callable[..., Any]) -> None:
        self.calls = [call for call in self.calls if call != func]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call every hook, and return the first result that is true."""
        results = [call(*args, **kwargs) for call in (self.calls[::-1] if self.reversed else self.calls)]
        return next(filter(None, results), None)

    def __bool__(self) -> bool:
        return bool(self.calls)

    def __eq__(self, other: object) -> bool:
        """A chain equals what was assigned to make it: its only function, or None."""
        if isinstance(other, HookChain):
            return self.calls == other.calls
        return self.calls == ([] if other is None else [other])

    def __repr__(self) -> str:
        return f"HookChain({self.calls})"


class hook:
    """A knob that holds a `HookChain`. Assigning a function, or None, replaces the whole chain."""

    def __init__(self, doc: str, *, reversed: bool = False) -> None:
        self.doc = doc
        self.reversed = reversed

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    # With no `__get__`, reading the chain is a plain attribute look-up, which every launch does.
    def __set__(self, group: base_knobs, value: Callable[..., Any] | None) -> None:
        if not isinstance(value, HookChain):
            function, value = value, HookChain(self.reversed)
            if function is not None:
                value.add(function)
        vars(group)[self.name] = value

    def __delete__(self, group: base_knobs) -> None:
        self.__set__(group, None)


class single_hook(hook):
    """A knob that holds one function, or None. Programs test it with `is None`, and call it themselves."""

    def __set__(self, group: base_knobs, value: Callable[..., Any] | None) -> None:
        if value is not None and not callable(value):
            raise TypeError(f"a hook must be callable, and {value!r} is not")
        vars(group)[self.name] = value


class base_knobs:
    """A group of knobs. Subclasses declare them as class attributes."""

    #: Counts the changes that code has made to any knob, so that readers can keep what they derive.
    version: ClassVar[int] = 0

    def __init__(self) -> None:
        #: For each knob set in code: what its variables held before, and what was written to them.
        self._displaced: dict[str, tuple[dict[str, str | None], dict[str, str | None]]] = {}
        for name in self.hook_descriptors:
            setattr(self, name, None)

    def _declared(self, kind: type) -> dict[str, Any]:
        members = {name: member for cls in type(self).__mro__[::-1] for name, member in vars(cls).items()}
        return {name: member for name, member in members.items() if isinstance(member, kind)}

    @property
    def knob_descriptors(self) -> dict[str, env_base]:
        return self._declared(env_base)

    @property
    def hook_descriptors(self) -> dict[str, hook]:
        return self._declared(hook)

    def _chains(self) -> dict[str, HookChain]:
        return {name: value for name, value in vars(self).items() if isinstance(value, HookChain)}

    @property
    def knobs(self) -> dict[str, Any]:
        """The value of each knob that has a variable."""
        return {name: getattr(self, name) for name in self.knob_descriptors}

    def copy(self: Group) -> Group:
        """A group with the same values, which changes apart from this one."""
        twin = type(self)()
        vars(twin).update(vars(self), _displaced={})
        for name, chain in self._chains().items():
            vars(twin)[name] = HookChain(chain.reversed)
            vars(twin)[name].calls = chain.calls
        return twin

    def reset(self: Group) -> Group:
        """Forget what code has set, hooks included."""
        for name in [*self.knob_descriptors, *self.hook_descriptors]:
            delattr(self, name)
        return self

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """On leaving, put the group's values, hooks and variables back as they were."""
        state = vars(self) | {"_displaced": dict(self._displaced)}
        calls = {name: chain.calls for name, chain in self._chains().items()}
        variables = {v: os.environ.get(v) for knob in self.knob_descriptors.values() for v in knob.variables}
        try:
            yield
        finally:
            self.__dict__ = state
            for name, functions in calls.items():
                getattr(self, name).calls = functions
            _write_variables(variables)
            base_knobs.version += 1
