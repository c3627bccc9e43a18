"""Plugins are installed for child processes, since a process finds its plugins once."""

import os
import re

import pytest
from terrazzo.cli import main
from terrazzo.plugin.registry import registry


@pytest.fixture
def install(tmp_path, monkeypatch, write):
    """`install(folder)` does for a project what `pip install -e` would."""
    registry()  # so that this process has found its own already

    def install(folder):
        entry = re.search(r'entry-points.terrazzo\]\n(.*) = "(.*)"', (folder / "pyproject.toml").read_text())
        # This name comes before the CPU plugin's, however terrazzo is installed.
        write(f"site/a_{entry[2]}-0.dist-info/entry_points.txt", f"[terrazzo]\n{entry[1]} = {entry[2]}\n")
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}{os.pathsep}{folder}", prepend=os.pathsep)
        for path in (tmp_path / "site", folder):
            monkeypatch.syspath_prepend(path)

    return install


@pytest.fixture
def acme(tmp_path, install, capsys):
    """Installs what `new-backend acme` writes. `acme(file, old, new)` then edits it."""
    assert main(["new-backend", "acme", "--dir", str(tmp_path / "acme")]) == 0
    capsys.readouterr()
    install(tmp_path / "acme")

    def edit(file, old, new):
        path = tmp_path / "acme/terrazzo_acme" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return edit


@pytest.fixture
def conform(capsys):
    """`conform(arch, *texts, flags="", status=0)` returns what the command printed."""

    def conform(arch, *texts, flags="", status=0):
        selection = [word for text in texts for word in ("-k", text)]
        try:
            actual = main(["conform", "-j1", "--arch", arch, *selection, *flags.split()])
        except SystemExit as exit:
            actual = exit.code
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return conform
