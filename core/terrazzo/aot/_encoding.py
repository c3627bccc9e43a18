"""Signatures as a bundle's JSON has them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from terrazzo.language.core import dtype
from terrazzo.runtime.relaunch.frozen import Opaque
from terrazzo.runtime.relaunch.signature import ABSENT, Constant, Form, Parameter, Signature, Typed


def encode_signature(signature: Signature) -> dict[str, Any]:
    parameters = [
        {"name": name, "form": _encode_form(form), "constexpr": is_constexpr, "variadic": is_variadic}
        | ({} if default is ABSENT else {"default": _encode_constant(default)})
        for name, form, default, is_constexpr, is_variadic in signature.parameters
    ]
    return {"name": signature.name, "parameters": parameters, "fields": sorted(signature.fields.items())}


def decode_signature(data: Mapping[str, Any]) -> Signature:
    parameters = [
        Parameter(
            each["name"],
            _decode_form(each["form"]),
            _decode_constant(each["default"]) if "default" in each else ABSENT,
            each["constexpr"],
            each["variadic"],
        )
        for each in data["parameters"]
    ]
    fields = {tuple(path): tuple(names) for path, names in data.get("fields", ())}
    return Signature(data["name"], parameters, fields)


def is_same_form(one: Form, other: Form) -> bool:
    return repr(_encode_form(one)) == repr(_encode_form(other))  # `==` would take 1 for True


def _encode_form(form: Form) -> Any:
    if isinstance(form, tuple):
        return [*map(_encode_form, form)]
    if isinstance(form, Constant):
        return {"constant": _encode_constant(form.value)}
    facts = {"multiple_of": form.multiple_of, "annotated": form.annotated, "regular": form.is_regular}
    return {"type": form.type, **facts}


def _decode_form(data: Any) -> Form:
    if isinstance(data, list):
        return tuple(map(_decode_form, data))
    if "constant" in data:
        return Constant(_decode_constant(data["constant"]))
    return Typed(data["type"], data["multiple_of"], data["annotated"], data.get("regular", False))


def _encode_constant(value: Any) -> Any:
    match value:
        case tuple():
            return [*map(_encode_constant, value)]
        case float():  # JSON has no infinity
            return {"float": value.hex()}
        case dtype():
            return {"dtype": value.name}
        case Opaque():
            return {"opaque": value.name, "digest": value.digest, "comparable": value.is_comparable}
    return value


def _decode_constant(data: Any) -> Any:
    match data:
        case list():
            return tuple(map(_decode_constant, data))
        case {"float": text}:
            return float.fromhex(text)
        case {"dtype": name}:
            return dtype(name)
        case dict():
            return Opaque(data["opaque"], data["digest"], data.get("comparable", False))
    return data
