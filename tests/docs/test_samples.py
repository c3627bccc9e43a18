"""The manual's code samples run.

The `python` blocks of a page are one program, run in an empty folder with `np`, `terrazzo` and `tl` imported.
Other blocks are left alone. A comment on the line before a block changes that:

    <!-- run -->                a shell block, run in its turn; every command must succeed
    <!-- file: add.py -->       written to that file, for later blocks to use
    <!-- raises: ValueError --> must raise that
    <!-- fragment -->           Python that cannot stand alone, of which only the syntax is checked

A page that has only fragments runs them inside its program in `contexts.py`.

`<!-- env: NAME=VALUE -->` anywhere sets a variable for the whole page, and `<!-- needs: torch cc -->` skips
the page where one of those modules or programs is missing.
"""

import ast
import importlib.util
import os
import pathlib
import re
import shutil
import sys
import textwrap

import pytest
from needs import require

from .contexts import CONTEXTS, NEEDS

ROOT = pathlib.Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?:(?P<indent> *)<!-- (?P<mark>run|file|raises|fragment)(?:: (?P<detail>.+?))? -->\n+)?"
    r" *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
PRELUDE = """\
import contextlib as _contextlib, pathlib as _pathlib, subprocess as _subprocess
import numpy as np, terrazzo, terrazzo.language as tl
def _write(name, text):
    _pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    _pathlib.Path(name).write_text(text, encoding="utf-8")
def _shell(script):
    _subprocess.run(["bash", "-euxo", "pipefail", "-c", script], check=True)
@_contextlib.contextmanager
def _raises(name):
    try:
        yield
    except Exception as error:
        if name not in [kind.__name__ for kind in type(error).__mro__]:
            raise
    else:
        raise AssertionError(f"the sample did not raise {name}")
"""


def statements(page):
    """What each sample of the page does, as Python."""
    for block in BLOCK.finditer(page):
        code, detail = textwrap.dedent(block["code"]), block["detail"]
        if block["mark"] == "fragment":
            ast.parse(code)
        elif block["mark"] == "file":
            yield f"_write({detail!r}, {code!r})\n"
        elif block["mark"] == "run":
            yield f"_shell({code!r})\n"
        elif block["mark"] == "raises":
            yield f"with _raises({detail!r}):\n{textwrap.indent(code, '    ')}"
        elif block["language"] == "python":
            yield code


def settings(page, kind):
    return [word for line in re.findall(rf"<!-- {kind}: (.+?) -->", page) for word in line.split()]


@pytest.fixture
def run_samples(write, python):
    def run_samples(page, status=0):
        require(*["shell"] * ("<!-- run -->" in page), *["elf toolchain"] * ("cc" in settings(page, "needs")))
        for need in settings(page, "needs"):
            if not (shutil.which(need) or importlib.util.find_spec(need)):
                pytest.skip(f"{need} is not installed")
        variables = dict(word.split("=", 1) for word in settings(page, "env"))
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        program = write("samples.py", "\n".join([PRELUDE, *statements(page)]))
        return python(program, status=status, PATH=path, **variables)

    return run_samples


PAGES = {path.name: path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md"))}
PAGES["front page"] = (ROOT / "README.md").read_text("utf-8")


def in_context(name):
    """A page of one sample, made of the fragments of this one. `(...)` stands for a plugin's instructions."""
    assert name in CONTEXTS, f"{name} has no sample that runs; give its fragments a program in contexts.py"
    fragments = [block["code"] for block in BLOCK.finditer(PAGES[name]) if block["mark"] == "fragment"]
    code = "".join(map(textwrap.dedent, fragments)).replace("=(...)", "=instructions")
    program = f"import sys; sys.path.append({str(ROOT)!r})" + textwrap.dedent(CONTEXTS[name])
    needs = f"<!-- needs: {NEEDS[name]} -->\n" if name in NEEDS else ""
    return f"{needs}```python\n{program.replace('FRAGMENTS', code)}```"


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if re.search("```python|<!--", page)])
def test_the_samples_of_a_page_run(name, run_samples):
    page = PAGES[name] if any(statements(PAGES[name])) else in_context(name)
    run_samples(page)


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```python\nx = 1\n```\ntext\n```python\nassert x == 2, 'second'\n```", "AssertionError: second"),
        (
            "<!-- file: a -->\n```\nhi\n```\n<!-- run -->\n```sh\ngrep hi a\ngrep bye a\ntrue\n```",
            "+ grep bye",
        ),
        ("<!-- raises: KeyError -->\n```python\npass\n```", "did not raise KeyError"),
    ],
    ids=["python", "shell", "raises"],
)
def test_a_wrong_sample_fails(page, complaint, run_samples):
    assert complaint in run_samples(page, status=1).stderr
