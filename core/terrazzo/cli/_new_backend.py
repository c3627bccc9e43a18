"""Write a plugin to start a back end from.

It installs with pip and passes `terrazzo conform` as it is. It generates Python for a stand-in device, which
you replace with your own, a piece at a time.

example:
  terrazzo new-backend acme
  pip install -e ./acme
  terrazzo conform --arch acme
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
from pathlib import Path

import terrazzo
from terrazzo.errors import TerrazzoError
from terrazzo.plugin.registry import registry
from terrazzo.plugin.suggestions import SUGGESTIONS

#: The package that is copied. The word stands for the plugin's name in its files.
_SKELETON, _PLACEHOLDER = Path(__file__).with_name("_skeleton"), "skeleton"

_PROJECT = """\
[build-system]
requires = ["setuptools>=68"]
build-backend = "setuptools.build_meta"

[project]
name = "terrazzo-{name}"
version = "0.1.0"
description = "terrazzo's plugin for {name}"
readme = "README.md"
requires-python = ">=3.10"
dependencies = ["terrazzo>={version}"]

[project.entry-points.terrazzo]
{name} = "{package}"

[tool.setuptools.packages.find]
include = ["{package}*"]
"""

_README = """\
# terrazzo-{name}

A back end for terrazzo. "Writing a back end" in terrazzo's manual says how to go on from here.

```sh
pip install -e .
terrazzo conform --arch {name}
TERRAZZO_OVERRIDE_ARCH={name} python your_program.py
```

| `{package}/` | Job |
|---|---|
| `__init__.py` | Declares the plugin |
| `targets.py` | Names the architectures |
| `backend.py` | The stages of compiling, and what the hardware lacks |
| `codegen.py` | Code for each primitive op |
| `driver.py` | Loads binaries and launches them |
| `machine.py` | A stand-in for the device, in NumPy |
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", type=_name, help="of the plugin, and of its first architecture"
    )
    parser.add_argument("--dir", type=Path, metavar="FOLDER", help="a new or empty folder (default: ./NAME)")


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", text):
        raise argparse.ArgumentTypeError(
            f"expected lower-case letters and digits, a letter first, in words joined by - or _, not {text!r}"
        )
    return text


def execute(arguments: argparse.Namespace) -> int:
    name, folder = arguments.name, arguments.dir or Path(arguments.name)
    if owner := _owner(name):
        raise TerrazzoError(f"the plugin {owner!r} has the name {name!r} already; choose another")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TerrazzoError(f"{folder} exists and is not an empty folder; name another with --dir")
    package = "terrazzo_" + name.replace("-", "_")
    facts = {"name": name, "package": package, "version": terrazzo.__version__}
    files = {"pyproject.toml": _PROJECT.format(**facts), "README.md": _README.format(**facts)}
    for source in _SKELETON.glob("*.py"):
        files[f"{package}/{source.name}"] = source.read_text("utf-8").replace(_PLACEHOLDER, name)
    (folder / package).mkdir(parents=True)
    for path, text in files.items():
        (folder / path).write_text(text, "utf-8")
    # Without a slash, pip would look for a distribution of that name.
    location = shlex.quote(os.path.join(os.curdir, folder))
    print(f"wrote {location}. Next:\n  pip install -e {location}\n  terrazzo conform --arch {name}")
    return 0


def _owner(name: str) -> str | None:
    """The plugin, installed or well known, that this name would be taken for."""
    for plugin in registry().plugins.values():
        family = plugin.family
        if name == plugin.name or (family and (name == family.backend or family.parse_architecture(name))):
            return plugin.name
    return next((known.plugin for known in SUGGESTIONS if name in known.prefixes), None)
