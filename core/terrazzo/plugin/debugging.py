"""`print` and `assert` for a back end whose code can report to the host.

The generated code knows each such op by a number. Its text stays in the metadata, so nothing needs quoting,
and what is printed or raised is what the interpreter would.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from terrazzo.errors import DeviceAssertionError, Span

if TYPE_CHECKING:
    from terrazzo.ir import Op
    from terrazzo.plugin.interfaces import Grid, Metadata


class DebugSites:
    """A stage calls `add`. The driver makes its own `DebugSites` from the same metadata, for the rest."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata

    def add(self, op: Op) -> int:
        """The number, from 1 up, by which the generated code is to name this `print` or `assert`."""
        if op.kind.name == "assert":
            return self.add_assertion(op.attrs["message"], op.span)
        types = [[value.dtype.name, value.shape] for value in op.operands]
        return self._number("debug_sites", {"attrs": op.attrs, "operands": types})

    def add_assertion(self, message: str, span: Span | None) -> int:
        return self._number("assertions", [message, span])

    def _number(self, table: str, record: object) -> int:
        if record not in (records := self._metadata.setdefault(table, [])):
            records.append(record)
        return records.index(record) + 1

    def assertion(self, site: int) -> tuple[str, Span | None]:
        """The message of an assertion, and its place in the source."""
        if "assertions" in self._metadata:
            message, span = self._metadata["assertions"][site - 1]
        else:  # older bundles number their assertions along with their prints
            record = self._metadata["debug_sites"][site - 1]
            message, span = record["attrs"]["message"], record["span"]
        return message, Span._from_json(span)

    def failure(self, site: int, program_id: Sequence[int]) -> DeviceAssertionError:
        """The error to raise when an assertion has failed."""
        message, span = self.assertion(site)
        return DeviceAssertionError.at(message, tuple(program_id), span)

    def print(self, site: int, program_id: Grid, operands: Any) -> None:
        """Write a print's lines. `operands[k]` has the row-major bytes of operand k, or their address."""
        import numpy as np

        from terrazzo import ir

        record, values, tiles = self._metadata["debug_sites"][site - 1], [], []
        for position, (name, shape) in enumerate(record["operands"]):
            type, data = ir.Type(ir.DType.named(name), tuple(shape)), operands[position]
            if isinstance(data, int):
                data = ctypes.string_at(data, type.size * type.dtype.bytes)
            values.append(ir.Value(type))
            tiles.append(np.frombuffer(data, ir.numerics.numpy_dtype(type.dtype)).reshape(type.shape))
        machine: Any = SimpleNamespace(program_id=tuple(program_id))
        ir.ops.print_.evaluate(ir.Op(ir.ops.print_, tuple(values), record["attrs"]), tiles, machine)
