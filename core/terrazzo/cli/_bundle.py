"""Check a bundle, and list its kernels with their architectures and signatures.

The exit status is 1 if the file is damaged, or is from a newer terrazzo. `terrazzo compile` makes bundles.
"""

from __future__ import annotations

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a bundle, such as kernels.tzb")


def execute(arguments: argparse.Namespace) -> int:
    from terrazzo import aot

    print(aot.load(arguments.file))
    return 0
