"""A specialisation as JSON, which the cache hooks are given and `JITFunction.preload` reads."""

from __future__ import annotations

import collections
import enum
import json
import operator
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo import language as tl
from terrazzo.language.function import SourceFunction
from terrazzo.plugin import Options, Target
from terrazzo.plugin.registry import registry
from terrazzo.runtime.arguments.paths import Path
from terrazzo.runtime.compile.specialization import Specialization, live_functions
from terrazzo.runtime.driver import active_device, device_running
from terrazzo.runtime.mode import launch_mode
from terrazzo.runtime.sources import ASTSource

if TYPE_CHECKING:
    from terrazzo.runtime.jit import JITFunction

VERSION = 1


class JitFunctionInfo(NamedTuple):
    module: str
    name: str
    jit_function: JITFunction


def hook_arguments(fn: JITFunction, variant: Specialization, warmup: bool) -> dict[str, Any]:
    src, options = variant.src, vars(variant.parsed)
    parameters = ", ".join(f"{name}: {type}" for name, type in src.signature.items())
    details = {
        **options,
        "key": variant.key,
        "signature": src.signature,
        "device": variant.device_index,
        "constants": src.constants,
        "configs": [src.attrs],
        "specialization_data": serialize(
            fn._fn_name, src.signature, src.constants, src.attrs, variant.options, variant.key, variant.target
        ),
        "is_warmup": warmup,
    }
    return {
        "key": variant.key,
        "repr": f"{fn.__qualname__}[{', '.join(f'{k}={v}' for k, v in options.items())}]({parameters})",
        "fn": JitFunctionInfo(fn.fn.__module__, fn.fn.__qualname__, fn),
        "compile": details,
        "is_manual_warmup": warmup,
        "already_compiled": False,
    }


def serialize(
    name: str,
    signature: Mapping[str, Any],
    constants: Mapping[Path, Any],
    attrs: Mapping[Path, Any],
    options: Options | Mapping[str, Any],
    key: str,
    target: Target | None,
) -> str:
    """Called as Triton's `serialize_specialization_data` is. The key is left out: reading makes it anew."""
    given = options if isinstance(options, Mapping) else vars(options)
    data = {
        "version": VERSION,
        "name": name,
        "signature": {parameter: _encode(type) for parameter, type in signature.items()},
        "constant_keys": list(constants),
        "constant_vals": [_encode(value) for value in constants.values()],
        "attrs_keys": list(attrs),
        "attrs_vals": list(attrs.values()),
        "options": {option: _encode(value) for option, value in given.items()},
        "target": target and vars(target),
    }
    return json.dumps(data)


def deserialize(fn: JITFunction, text: str) -> Specialization:
    try:
        data = json.loads(text)
        if data.get("version") != VERSION:
            raise RuntimeError(
                f"Specialization data has version {data.get('version')}; only {VERSION} is read"
            )
        if data["name"] != fn._fn_name:
            raise RuntimeError(f"Specialization data is for {data['name']}, not for {fn._fn_name}")
        signature = {name: _decode(type) for name, type in data["signature"].items()}
        constants = dict(
            zip(map(tuple, data["constant_keys"]), map(_decode, data["constant_vals"]), strict=True)
        )
        attrs = dict(zip(map(tuple, data["attrs_keys"]), data["attrs_vals"], strict=True))
        options = {name: _decode(value) for name, value in data["options"].items()}
        target = data["target"] and Target(**data["target"])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise RuntimeError(f"Specialization data is damaged: {error!r}") from None

    device = None
    if not launch_mode().interpret:
        served = [f.backend for f in registry().families if f.driver_class().is_active()]
        device = device_running(target) if target and target.backend in served else active_device()
    variant = Specialization(ASTSource(fn, signature, constants, attrs), options, device)
    if device is not None and variant.target != target:
        raise RuntimeError(f"Specialization data is for {data['target']}, not for {variant.target}")
    return variant


def _encode(value: Any) -> Any:
    """JSON's own scalars stay as they are; everything else is a dict that says what it is."""
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, tl.constexpr):
        return _encode(value.value)
    if isinstance(value, tl.pointer_type):
        return {"pointer": _encode(value.element_ty), "const": value.const}
    if type(value) is tl.dtype:
        return {"dtype": value.name}
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
        return {"named": type(value).__name__, "fields": fields, "items": [*map(_encode, value)]}
    if type(value) in (tuple, list):
        return {type(value).__name__: [*map(_encode, value)]}
    if type(value) is dict:
        return {"dict": [_encode(item) for item in value.items()]}
    if isinstance(value, SourceFunction) and hasattr(value, "_fn_name"):  # a JITFunction
        return {"function": value._fn_name, "key": value.cache_key}
    if isinstance(value, enum.Enum):
        return {"module": type(value).__module__, "global": f"{type(value).__qualname__}.{value.name}"}
    if isinstance(value, SourceFunction) or hasattr(value, "__qualname__"):
        return {"module": value.__module__, "global": value.__qualname__}
    return {"opaque": type(value).__name__}


def _decode(data: Any) -> Any:
    match data:
        case {"dtype": name}:
            return tl.dtype(name)
        case {"pointer": pointee, "const": const}:
            return tl.pointer_type(_decode(pointee), const=const)
        case {"named": name, "fields": fields, "items": items}:
            return collections.namedtuple(name, fields)(*map(_decode, items))
        case {"tuple": items}:
            return tuple(map(_decode, items))
        case {"list": items}:
            return list(map(_decode, items))
        case {"dict": items}:
            return dict(map(_decode, items))
        case {"function": name, "key": key}:
            for function in list(live_functions.values()):
                if function._fn_name == name and function.cache_key == key:
                    return function
            raise RuntimeError(f"Specialization data needs {name}, which has changed or is not imported")
        case {"module": module, "global": name}:
            try:
                return operator.attrgetter(name)(sys.modules[module])
            except (KeyError, AttributeError):
                raise RuntimeError(
                    f"Specialization data needs {module}.{name}, which is not imported"
                ) from None
        case {"opaque": name}:
            raise RuntimeError(f"Specialization data cannot hold a constant of the class {name}")
    return data
