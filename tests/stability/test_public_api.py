"""What the manual shows stays: each name in public_api.txt, and each way of calling it.

`python tests/stability/test_public_api.py` adds what the manual newly shows. Lines are removed only by hand.
"""

import argparse
import ast
import enum
import importlib
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from terrazzo import knobs

PINNED = Path(__file__).with_name("public_api.txt")
ROOT = Path(__file__).parents[2]
#: A name that several of these have is pinned under the first.
MODULES = """
    . language language.extra.libdevice language.target_info aot compat errors knobs testing runtime
    runtime.cache runtime.gpu tools.tensor_descriptor plugin plugin.gpu plugin.native plugin.tools
    plugin.export ir ir.ops ir.types passes interpreter frontend simulator codegen.llvm codegen.math
    codegen.primitives codegen.simt codegen.simt.native
"""
LITERALS = (type(None), bool, int, str)


def spelling(function):
    """The parameters, without annotations, and with `...` for a default that is no plain literal."""
    if isinstance(function, enum.EnumMeta):  # the rest of its signature is Python's, and varies
        return "(value)"
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    plain = [
        p.replace(
            annotation=p.empty,
            default=p.default if type(p.default) in LITERALS or p.default is p.empty else ...,
        )
        for p in parameters
        if not p.name.startswith("_")
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("terrazzo")


def members(kind):
    for base in filter(is_ours, kind.__mro__):
        names = [*vars(base), *vars(base).get("__annotations__", ())]
        for name in (name for name in names if not name.startswith("_")):
            member = getattr(kind, name, None)
            yield name, spelling(member) if inspect.isroutine(member) and callable(member) else ""


def exported(module):
    if hasattr(module, "__all__"):
        return module.__all__
    is_table = module.__name__.endswith((".ops", ".types", ".libdevice", ".math"))
    return [
        name
        for name, value in vars(module).items()
        if name[0] != "_"
        and (is_ours(value) if is_table else getattr(value, "__module__", "") == module.__name__)
    ]


def words_by_page(root):
    """The words that each page sets as code."""
    texts = (page.read_text("utf-8") for page in (root / "README.md", *root.glob("docs/*.md")))
    return [set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text)))) for text in texts]


def python_names(pages):
    """A name counts on a page that has its module, unless that goes without saying, and a member's class."""
    seen = set()
    for path in MODULES.split():
        module = importlib.import_module(f"terrazzo.{path}".rstrip("."))
        is_implied = path == "." or path.startswith("language")
        about = [words for words in pages if is_implied or path.rpartition(".")[2] in words]
        for name in exported(module):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if not any(name in words for words in about) or (name, id(value)) in seen:
                continue
            seen.add((name, id(value)))
            yield full, spelling(getattr(value, "fn", value)) if callable(value) else ""
            for member, parameters in members(value) if inspect.isclass(value) else ():
                if any({name, member} <= words for words in pages):
                    yield f"{full}.{member}", parameters


def settings():
    for group_name, group in knobs.groups().items():
        for name in (
            name for name in dir(type(group)) if not hasattr(knobs.base_knobs, name) and name[0] != "_"
        ):
            variables = getattr(group.knob_descriptors.get(name), "variables", ())
            yield " ".join(["knob", f"{group_name}.{name}", *variables]), ""


def commands():
    from terrazzo.cli import _main

    for name, command in _main.COMMANDS.items():
        command.configure(parser := argparse.ArgumentParser())
        for action in parser._actions:
            yield from (
                (f"command {name} {word}", "") for word in (*action.option_strings, *(action.choices or ()))
            )


def current():
    return dict([*python_names(words_by_page(ROOT)), *settings(), *commands()])


def pinned():
    return dict(re.fullmatch(r"([^(]*)(.*)", line).groups() for line in PINNED.read_text().splitlines())


class Calls(NamedTuple):
    positional: list
    keywords: set
    defaults: dict
    stars: set

    @staticmethod
    def of(text):
        args = ast.parse(f"def f{text}: pass").body[0].args
        positional = [arg.arg for arg in (*args.posonlyargs, *args.args)]
        pairs = [*zip(positional[::-1], args.defaults[::-1], strict=False)]
        pairs += zip((arg.arg for arg in args.kwonlyargs), args.kw_defaults, strict=True)
        keywords = {arg.arg for arg in (*args.args, *args.kwonlyargs)}
        stars = {star for star, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}
        return Calls(
            positional, keywords, {name: ast.unparse(value) for name, value in pairs if value}, stars
        )


def still_takes(before, now):
    if before == now or not before:
        return True
    old, new = Calls.of(before), Calls.of(now or "()")
    added = {*new.positional, *new.keywords} - {*old.positional, *old.keywords}
    return (
        new.positional[: None if "*" in old.stars else len(old.positional)] == old.positional
        and old.keywords <= new.keywords
        and old.stars <= new.stars
        and old.defaults.items() <= new.defaults.items()
        and added <= new.defaults.keys()
    )


def test_all_that_the_manual_shows_is_pinned():
    assert sorted(current().keys() - pinned().keys()) == []


def test_nothing_is_removed_or_changed():
    now = current()
    broken = [
        f"{name}{before} is now {now.get(name, 'gone')}"
        for name, before in pinned().items()
        if name not in now or not still_takes(before, now[name])
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("(a, b=1, c=2, *, k=None, m=0, **more)", True),
        ("(a, b=1, k=None)", True),
        ("(a, b=2, *, k=None)", False),
        ("(a, c=0, b=1, *, k=None)", False),
        ("(a, b=1, *, k=None, m)", False),
        ("(a, /, b=1, *, k=None)", False),
        ("(a, b=1)", False),
    ],
)
def test_what_counts_as_a_change(now, fits):
    assert still_takes("(a, b=1, *, k=None)", now) == fits


if __name__ == "__main__":
    old, now = pinned(), current()
    kept = {
        name: before for name, before in old.items() if name not in now or not still_takes(before, now[name])
    }
    PINNED.write_text("".join(f"{name}{parameters}\n" for name, parameters in sorted((now | kept).items())))
