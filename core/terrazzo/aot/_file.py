"""A bundle's bytes. Every release must read what any earlier one wrote, so nothing here may change meaning.

    terrazzo bundle VERSION
    the SHA-256 of the rest, in hexadecimal
    a JSON object, in gzip's format

Readers pass over keys that they do not know. What they must not pass over needs a new VERSION.
"""

from __future__ import annotations

import base64
import contextlib
import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import terrazzo
from terrazzo.aot._encoding import decode_signature, encode_signature
from terrazzo.errors import TerrazzoError
from terrazzo.host.systems import system
from terrazzo.plugin import Target
from terrazzo.plugin.export import Binary
from terrazzo.runtime.relaunch.options import portable_options
from terrazzo.runtime.relaunch.signature import Signature

VERSION = 1
_MAGIC = b"terrazzo bundle "


class BundleError(TerrazzoError):
    """A file is not a bundle that this release can read."""


class Entry(NamedTuple):
    """One specialisation of a kernel, for one target. `abi` is the `Exporter.abi` of its plugin."""

    signature: Signature
    abi: int
    binary: Binary
    options: dict[str, Any]
    #: The `fingerprint` of the function that it was compiled from, if that is known.
    function: str | None


def write(path: Path, entries: Iterable[Entry]) -> None:
    """The same entries give the same bytes, and a reader never sees half a file."""
    content = {"terrazzo": terrazzo.__version__, "kernels": [_encode(entry) for entry in entries]}
    body = gzip.compress(json.dumps(content, default=str).encode(), mtime=0)
    data = b"%s%d\n%s\n%s" % (_MAGIC, VERSION, _checksum(body), body)
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(data)
        return
    target = path.resolve()
    partial = target.with_name(f".bundle.{os.urandom(8).hex()}")
    try:
        partial.write_bytes(data)
        system.replace_file(str(partial), str(target))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def read(data: bytes, name: str) -> list[Entry]:
    def damaged(reason: str) -> BundleError:
        return BundleError(f"{name} is damaged: {reason}. Copy it again, as binary, or rebuild it")

    if not data.startswith(_MAGIC):
        raise BundleError(f"{name} is not a terrazzo bundle, or its start is damaged")
    first, checksum, body = [*data.split(b"\n", 2), b"", b""][:3]
    if not re.fullmatch(rb"[1-9]\d{0,8}", version := first.removeprefix(_MAGIC)):
        raise damaged("its first line has no version")
    if int(version) > VERSION:
        raise BundleError(
            f"{name} is from a newer terrazzo: its format has version {int(version)}, and "
            f"terrazzo {terrazzo.__version__} reads up to {VERSION}. Upgrade terrazzo"
        )
    if checksum != _checksum(body):
        raise damaged("its checksum does not match, so it was changed or cut short")
    try:
        return [_decode(record) for record in json.loads(gzip.decompress(body))["kernels"]]
    except (OSError, EOFError, zlib.error, ValueError, TypeError, LookupError, AttributeError) as error:
        raise damaged(f"its content is malformed ({error!r})") from None


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _encode(entry: Entry) -> dict[str, Any]:
    target, outputs, metadata = entry.binary
    return {
        **encode_signature(entry.signature),
        "function": entry.function,
        "options": entry.options,
        "target": {"backend": target.backend, "arch": target.arch, "warp_size": target.warp_size},
        "abi": entry.abi,
        "metadata": metadata,
        "outputs": {
            stage: {"text": output}
            if isinstance(output, str)
            else {"base64": base64.b64encode(output).decode()}
            for stage, output in outputs.items()
        },
    }


def _decode(record: dict[str, Any]) -> Entry:
    target = Target(*(record["target"][key] for key in ("backend", "arch", "warp_size")))
    outputs = {
        stage: output["text"] if "text" in output else base64.b64decode(output["base64"], validate=True)
        for stage, output in record["outputs"].items()
    }
    binary = Binary(target, outputs, dict(record["metadata"]))
    # Early bundles have the options only among the metadata.
    options = portable_options(dict(record.get("options", binary.metadata)))
    return Entry(decode_signature(record), int(record["abi"]), binary, options, record.get("function"))
