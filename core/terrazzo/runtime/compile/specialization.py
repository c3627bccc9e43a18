"""One variant of a @jit function: all that a launch decides before it needs a kernel."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.plugin import Options, Target
from terrazzo.runtime.arguments.constants import plain
from terrazzo.runtime.arguments.paths import Path, follow
from terrazzo.runtime.arguments.readers import ALIGNMENT, Spec, flat_parts, signature_of
from terrazzo.runtime.compile.compiler import INERT_OPTIONS, RUNTIME_OPTIONS, chosen_target
from terrazzo.runtime.driver import Device, current_target, make_backend
from terrazzo.runtime.mode import launch_mode
from terrazzo.runtime.sources import DIVISIBILITY, ASTSource

if TYPE_CHECKING:
    from terrazzo.runtime.jit import JITFunction

_EQUAL_TO = "tt.equal_to"
#: A constexpr parameter with one of these names also sets the option.
_SHARED_NAMES = ("num_warps", "num_stages", "num_ctas")
#: Libraries pass these whether or not the launch does. The key has `debug` as parsed.
_UNKEYED = ("debug", *INERT_OPTIONS)

#: Every function that is alive, so that specialisation data can name those that are arguments.
live_functions: weakref.WeakValueDictionary[int, JITFunction] = weakref.WeakValueDictionary()


class Specialization:
    """`options` are as the launch gave them. With no `device`, the kernel is for the interpreter."""

    def __init__(self, src: ASTSource, options: Mapping[str, Any], device: Device | None) -> None:
        self.src = src
        self.options = dict(options)
        self.device_index = device.index if device else 0
        self.target: Target | None = None
        if device is None:
            self.parsed = Options.parse(options)
        else:
            backend = make_backend(chosen_target(options) or current_target(device))
            self.target, self.parsed = backend.target, backend.parse_options(options)
            known = vars(self.parsed).keys() | backend.ignored_options | RUNTIME_OPTIONS
            for name in options.keys() - known:
                raise UnknownKeyword(
                    f"Keyword argument {name} was specified but unrecognised: it is no parameter of "
                    f"{src.name}, and the options of {self.target.backend} are {', '.join(sorted(known))}"
                )
        ones = sorted(path for path, facts in src.attrs.items() if [_EQUAL_TO, 1] in facts)
        given = sorted((name, str(value)) for name, value in options.items() if name not in _UNKEYED)
        settings = self.parsed.debug, launch_mode().code_settings
        #: Names the kernel in the function's `device_caches`.
        self.key = f"{src.specialization()} {ones} {given} {settings} {self.target}"

    @classmethod
    def of_launch(
        cls,
        fn: JITFunction,
        arguments: Sequence[Any],
        parts: Sequence[Any],
        options: Mapping[str, Any],
        device: Device | None,
    ) -> Specialization:
        constants, attrs = {}, {}
        for path, part in flat_parts(parts):
            if not isinstance(part, Spec):
                is_one = part == "1" and not fn.params[path[0]].is_constexpr
                constants[path] = 1 if is_one else plain(follow(arguments, path))
            elif part.is_irregular:
                attrs[path] = [[DIVISIBILITY, ALIGNMENT // 2]]
            elif part.divisible or part.is_one:
                attrs[path] = [[DIVISIBILITY, ALIGNMENT] if part.divisible else [_EQUAL_TO, 1]]
        signature = {name: signature_of(part) for name, part in zip(fn.arg_names, parts, strict=True)}
        options = implied_options(fn, constants) | dict(options)
        return cls(ASTSource(fn, signature, constants, attrs), options, device)


def implied_options(fn: JITFunction, constants: Mapping[Path, Any]) -> dict[str, Any]:
    """The options that the decorator and the constexpr arguments set."""
    implied: dict[str, Any] = {"debug": True} if fn.debug else {}
    for index, name in enumerate(fn.arg_names):
        if name in _SHARED_NAMES and index in fn.constexprs and _is_count(name, constants.get((index,))):
            implied[name] = constants[index,]
    return implied


class UnknownKeyword(KeyError, TypeError):
    """A launch has a keyword that is neither a parameter nor an option. Triton raises KeyError for it."""

    __str__ = Exception.__str__


def _is_count(name: str, value: Any) -> bool:
    return type(value) is int and value > 0 and (name == "num_stages" or value & value - 1 == 0)
