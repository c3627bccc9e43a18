"""`@pytest.mark.needs("fork")` skips a test where the system lacks that."""

import os
import shutil
import sys

import pytest

_IS_LINUX, _IS_POSIX = sys.platform == "linux", os.name == "posix"

#: Whether each thing is here.
HERE = {
    "linux": _IS_LINUX,  # its /proc, its /sys or its C library
    "fork": hasattr(os, "fork"),
    "signals": _IS_POSIX,  # SIGALRM, SIGUSR1, or sending any to a process
    "shell": _IS_POSIX,  # scripts that start with #!, and pipelines
    "posix files": _IS_POSIX,  # permissions, symbolic links, FIFOs, /dev, and any character in a name
    "limits": _IS_LINUX,  # `resource` limits that are enforced
    "elf toolchain": _IS_LINUX and bool(shutil.which("g++")),  # gcc and g++, making ELF files
    "jitlink": _IS_POSIX,  # LLVM's newer linker, which llvmlite leaves out on Windows
    "ptxas": sys.platform != "darwin",  # NVIDIA makes its tools and its driver for Linux and Windows
}


def require(*things):
    """The same for a fixture, or for a part of a test."""
    if missing := [thing for thing in things if not HERE[thing]]:
        pytest.skip(f"needs {' and '.join(missing)}")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        require(*mark.args)
