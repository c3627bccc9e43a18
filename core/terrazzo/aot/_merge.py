"""Which kernels can share a bundle: a launch must reach each, and never mistake one for another."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.aot._binaries import architecture_name
from terrazzo.aot._encoding import encode_signature, is_same_form
from terrazzo.aot._file import Entry
from terrazzo.aot._folders import is_same_code
from terrazzo.runtime.relaunch.signature import ABSENT, Constant, Signature, Typed


def merge(stored: Sequence[Entry], added: Sequence[Entry], replace: bool) -> list[Entry]:
    """All of them, each once. With `replace`, stored entries give way to added ones that they clash with."""
    entries = [old for old in stored if not (replace and any(_clash(old, new) for new in added))]
    for new in added:
        for old in entries:
            if clash := _clash(old, new):
                remedy = "Save them under different names, as in save(path, {name: kernel})"
                remedy += ", or pass replace=True (--replace) to drop the stored one" * (old in stored)
                raise ValueError(f"two kernels for {architecture_name(new.binary.target)} {clash}. {remedy}")
        if not any(_is_same_config(old, new) for old in entries):
            entries.append(new)
    return entries


def _clash(one: Entry, other: Entry) -> str | None:
    if (one.signature.name, one.binary.target) != (other.signature.name, other.binary.target):
        return None
    are_strangers = one.function and other.function and one.function != other.function
    if _is_same_config(one, other):
        if is_same_code(one.binary.outputs, other.binary.outputs) and not are_strangers:
            return None
        return f"are {one.signature} with the same options, but differ in their code"
    if are_strangers and not _are_disjoint(one.signature, other.signature):
        return f"are different functions, and one launch could fit both {one.signature} and {other.signature}"
    return None


def are_configs_of_one_variant(one: Entry, other: Entry) -> bool:
    """Whether they have one name, specialisation and target."""
    if one.binary.target != other.binary.target:
        return False
    return repr(encode_signature(one.signature)) == repr(encode_signature(other.signature))


def _is_same_config(one: Entry, other: Entry) -> bool:
    shared = one.options.keys() & other.options.keys()
    return all(one.options[name] == other.options[name] for name in shared) and are_configs_of_one_variant(
        one, other
    )


def _are_disjoint(one: Signature, other: Signature) -> bool:
    """Whether they differ in something that no arguments could satisfy in both."""
    for first, second in (one, other), (other, one):
        if sum(p.default is ABSENT and not p.is_constexpr for p in first.parameters) > len(second.parameters):
            return True
    shared = one.leaves.keys() & other.leaves.keys()
    return any(_exclude_each_other(one.leaves[path], other.leaves[path]) for path in shared)


def _exclude_each_other(one: Constant | Typed, other: Constant | Typed) -> bool:
    if isinstance(one, Constant) and isinstance(other, Constant):
        return not is_same_form(one, other)
    ours, its = (_memory_taken(form) for form in (one, other))
    return ours != its and "anything" not in (ours, its)


def _memory_taken(form: Constant | Typed) -> str | None:
    if isinstance(form, Constant) or not form.is_memory:
        return None
    return "anything" if form.annotated else form.type.replace("*k", "*")
