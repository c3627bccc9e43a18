"""The example plugins and `terrazzo new-backend`. `tox -e backends` installs them, and runs all the cases."""

import ast
import importlib
import re
from pathlib import Path

import pytest
from terrazzo import passes
from terrazzo.cli import main

ROOT = Path(__file__).parents[2]
C99, SATURATING = ROOT / "examples/backend-c99", ROOT / "examples/plugin-saturating"
PYTEST = "-m", "pytest", "-q", "-p", "no:cacheprovider"

#: Between them they have every primitive.
SAMPLE = (
    *("the_grid", "scalar_arguments[bfloat16", "their_limits[int8", "all_types[f16", "at_once", "gather[1"),
    *("means_what_it_does_in_python[branches", "a_lock", "printed_text", "names_its_program"),
)

needs_cc = pytest.mark.needs("elf toolchain")


@needs_cc
def test_the_c_back_end_conforms(install, conform):
    install(C99)
    assert f"c99, on the device: {len(SAMPLE)} passed, 0 failed, 0 unsupported" in conform("c99", *SAMPLE)


@pytest.mark.parametrize("folder", [pytest.param(C99, marks=needs_cc), SATURATING], ids=["c99", "saturating"])
def test_an_example_passes_its_own_tests(install, python, folder):
    install(folder)
    python(*PYTEST, folder / "tests")


def test_the_c_back_end_is_small_and_unknown_to_the_core():
    assert sum(len(path.read_text().splitlines()) for path in C99.glob("terrazzo_c99/*.py")) <= 600
    assert [
        path for path in ROOT.glob("core/**/*.py") if re.search(r"\bc99|_c99", path.read_text("utf-8"))
    ] == []


def test_plugins_import_only_what_the_manual_names():
    manual = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("writing-a-back-end.md", "ir.md"))
    files = [
        *C99.glob("terrazzo_c99/*.py"),
        *SATURATING.glob("*.py"),
        *ROOT.glob("core/*/cli/_skeleton/*.py"),
    ]
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("terrazzo."):
            exported = getattr(importlib.import_module(node.module), "__all__", ())
            assert node.module in manual
            assert [x.name for x in node.names if x.name not in exported and x.name not in manual] == []


def test_the_manual_lists_the_primitives():
    section = (ROOT / "docs/writing-a-back-end.md").read_text("utf-8").split("## The primitives")[1]
    rows = re.findall(r"^\| (`.*?) \|", section.split("To read a function")[0], re.M)
    assert sorted(re.findall(r"`(\w+)", " ".join(rows))) == sorted(kind.name for kind in passes.PRIMITIVES)


def test_a_new_back_end_conforms(acme, conform):
    assert f"acme, on the device: {len(SAMPLE)} passed, 0 failed, 0 unsupported" in conform("acme", *SAMPLE)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cpu", "has the name"),
        ("x86-64-v3", "has the name"),
        ("cuda", "has the name"),
        ("full", "not an empty"),
    ],
)
def test_a_new_back_end_takes_no_name_or_folder_that_is_in_use(write, monkeypatch, capsys, name, message):
    monkeypatch.chdir((notes := write("full/notes.txt", "")).parents[1])
    assert main(["new-backend", name]) == 1
    assert message in capsys.readouterr().err
    assert [path.resolve() for path in Path().glob("*/*")] == [notes.resolve()]


@pytest.mark.parametrize("name", ["Acme", "9lives", "a b", "../up", 'a"b', "a-", ""])
def test_a_new_back_end_needs_a_plain_name(capsys, name):
    with pytest.raises(SystemExit, match="2"):
        main(["new-backend", name])
    assert "lower-case letters" in capsys.readouterr().err
