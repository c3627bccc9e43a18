"""Where kernels' source comes from, and what their cache keys follow."""

import linecache
import os
import runpy
import subprocess
import sys
import types

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import CompilationError
from terrazzo.testing.conformance.snippets import define

MODULE = '''import terrazzo
import terrazzo.language as tl

def make(value):
    bias = tl.constexpr(value)

    @terrazzo.jit(
        do_not_specialize=[]  # def not_this_one():
    )
    def größe(Out):
        """A docstring
that leaves the margin."""
# and so does this comment
        länge = (3 +
  4)
        tl.store(Out, länge + bias)

    return größe
'''


def result_of(kernel):
    out = np.zeros(1, np.int32)
    kernel[(1,)](out)
    return out[0]


@pytest.mark.parametrize(
    "data",
    [
        MODULE.encode(),
        MODULE.replace("\n", "\r\n").encode(),
        MODULE.replace("    ", "\t").encode(),
        MODULE.encode("utf-8-sig"),
        f"# coding: latin-1\n{MODULE}".encode("latin-1"),
    ],
    ids=["plain", "crlf", "tabs", "bom", "latin-1"],
)
def test_files_of_every_kind(mode, tmp_path, data):
    (path := tmp_path / "kernels.py").write_bytes(data)
    kernel = runpy.run_path(str(path))["make"](10)
    assert kernel.src.startswith("def größe(Out):\n")
    assert result_of(kernel) == 17


def test_a_file_that_changes_after_import(mode, tmp_path):
    (path := tmp_path / "kernels.py").write_text(MODULE, "utf-8")
    old = runpy.run_path(str(path))["make"](0)
    path.write_text(MODULE.replace("(3 +", "(300 +"), "utf-8")
    new = runpy.run_path(str(path))["make"](0)
    assert (result_of(old), result_of(new)) == (7, 304)


def test_a_notebook_cell(mode, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell-3>", (0, None, MODULE.splitlines(keepends=True), "<cell-3>"))
    namespace = {}
    exec(compile(MODULE, "<cell-3>", "exec"), namespace)
    assert result_of(namespace["make"](1)) == 8


def test_python_dash_c():
    script = f"{MODULE}\nimport numpy\nout = numpy.zeros(1, int)\nmake(2)[(1,)](out)\nprint(out[0])"
    environment = os.environ | {"TERRAZZO_INTERPRET": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "9\n"


def test_the_prompt_is_searched_for_the_matching_definition(mode, monkeypatch):
    def typed(number):
        return ["@terrazzo.jit", "def kernel(Out):", f"    tl.store(Out, {number})"]

    history = [None, *typed(1), *typed(2), "x = 3"]
    readline = types.SimpleNamespace(
        get_history_item=history.__getitem__, get_current_history_length=lambda: 7
    )
    monkeypatch.setitem(sys.modules, "readline", readline)
    namespace = {"terrazzo": terrazzo, "tl": tl}
    exec(compile("\n".join(typed(1)), "<stdin>", "exec"), namespace)
    assert result_of(namespace["kernel"]) == 1


def test_missing_source_fails_at_launch_with_a_remedy(mode):
    namespace = {}
    exec(MODULE, namespace)
    kernel = namespace["make"](1)
    with pytest.raises(CompilationError, match="write it to a file and import that"):
        result_of(kernel)


def test_the_interpreter_runs_a_kernel_from_exec(monkeypatch):
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    template = "@terrazzo.jit\ndef kernel(Out):\n    tl.store(Out, 1)\n"
    text, namespace = template.replace("1", "5"), {"terrazzo": terrazzo, "tl": tl}
    exec(text, namespace)
    assert result_of(namespace["kernel"]) == 5


def test_edited_source_is_what_compiles(mode):
    @terrazzo.jit
    def kernel(Out):
        tl.store(Out, 1)

    kernel._unsafe_update_src(kernel.src.replace("1", "41 + 1"))
    assert result_of(kernel) == 42


def test_errors_in_a_generated_kernel_point_at_the_template_that_it_names(mode):
    @terrazzo.jit
    def template(Out):
        tl.store(Out, tl.arange(3, 1))

    @terrazzo.jit
    def generated(Out):
        pass

    generated._unsafe_update_src(template.src)
    place = {"file_name": __file__, "def_file_line_number": template.fn.__code__.co_firstlineno + 1}
    for name, value in (place | {"def_file_col_number": 5}).items():
        assert getattr(template, name) == value
        setattr(generated, name, value)
    spans = []
    for kernel in (template, generated):
        with pytest.raises(CompilationError) as caught:
            result_of(kernel)
        spans.append((caught.value.span.file, caught.value.span.line, caught.value.span.column))
    assert spans[0] == spans[1]


LIBRARY = """
import dataclasses, enum, functools, numpy, terrazzo, terrazzo.language as tl, types
SCALE = tl.constexpr(2)
settings = types.ModuleType("settings")
settings.SHIFT = 3

@terrazzo.constexpr_function
def size():
    return 4

@terrazzo.aggregate
class Box:
    value: tl.tensor

    @terrazzo.jit
    def get(self):
        return self.value + 5

    WIDTHS = [7]

    @property
    def width(self):
        return self.WIDTHS[0] + 8

@terrazzo.jit
def ping(x, N: tl.constexpr):
    return x * SCALE + settings.SHIFT if N == 0 else pong(x, N - 1)

@terrazzo.jit
def pong(x, N: tl.constexpr, extra=6):
    return ping(Box(x).get() + size() + extra, N)

CHOICES = tl.constexpr((pong,))
BIAS = 9

def helper(x, depth=11):
    return helper(x, depth - 1) if depth else x + BIAS

def make_builtin(factor):
    return tl.core.builtin(lambda x, _semantic: helper(x) * factor)

@terrazzo.jit
def in_dataclass(x):
    return x + 12

@terrazzo.jit
def in_enum(x):
    return x + 13

@dataclasses.dataclass(slots=True)
class Layer:
    activation: object

class Choice(enum.Enum):
    ONLY = in_enum

scaled = make_builtin(14)
table = numpy.zeros(2000)
table[1000] = 15
held = Layer(in_dataclass), Choice.ONLY, functools.partial(helper, depth=16), {"a", "b"}
HELD = tl.constexpr(types.SimpleNamespace(table=table, others=held))

@terrazzo.jit
def kernel(Out):
    tl.store(Out, CHOICES[0](scaled(tl.load(Out)), 1) + HELD.table[1000])
"""


def key_of(tmp_path, text):
    (path := tmp_path / f"library{len(list(tmp_path.iterdir()))}.py").write_text(text)
    return runpy.run_path(str(path))["kernel"].cache_key


EDITS = ["constexpr(2", "SHIFT = 3", "return 4", "value + 5", "extra=6", "WIDTHS = [7", "[0] + 8", "BIAS = 9"]
EDITS += ["depth=11", "x + 12", "x + 13", "make_builtin(14", "[1000] = 15", "depth=16"]


@pytest.mark.parametrize("edited", EDITS)
def test_the_key_follows_all_that_a_kernel_reaches(tmp_path, edited):
    assert key_of(tmp_path, LIBRARY) == key_of(tmp_path, LIBRARY)
    assert key_of(tmp_path, LIBRARY) != key_of(tmp_path, LIBRARY.replace(edited, f"{edited}0"))


def test_a_global_that_changes_after_compilation_is_an_error(mode):
    kernel = define(["Out"], "tl.store(Out, VALUE)")
    kernel.__globals__["VALUE"] = tl.constexpr(1)
    assert result_of(kernel) == 1
    kernel.__globals__["VALUE"] = tl.constexpr(2)
    with pytest.raises(RuntimeError, match="VALUE"):
        result_of(kernel)
