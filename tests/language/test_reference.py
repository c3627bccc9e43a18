import re
from pathlib import Path

import terrazzo.language as tl
from terrazzo.testing.conformance import cases

HERE = Path(__file__).parent


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(?:tl\.)?(\w+)", (HERE.parents[1] / "docs/language.md").read_text("utf-8")))
    assert set(tl.__all__) - listed == set()


def test_every_builtin_appears_in_a_test():
    files = [*HERE.glob("test_*.py"), *Path(cases.__file__).parent.glob("*.py")]
    words = set(re.findall(r"\w+", "".join(path.read_text("utf-8") for path in files)))
    builtins = {name for name in tl.__all__ if tl.core.is_builtin(getattr(tl, name))}
    assert {
        name for name in builtins if name.removeprefix("atomic_") not in words and name not in words
    } == set()
