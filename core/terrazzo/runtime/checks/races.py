"""The error for a race. It holds no address, since those differ from one run to the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from terrazzo.errors import RaceError
from terrazzo.host.memory import bytes_at
from terrazzo.ir import DType
from terrazzo.plugin import Grid
from terrazzo.runtime.checks.layout import Access, Race
from terrazzo.runtime.checks.plans import Arguments
from terrazzo.runtime.checks.sites import Site

_VERBS = {
    Access.READ: "reads it",
    Access.WRITE: "writes it",
    Access.ATOMIC_READ: "reads it atomically",
    Access.ATOMIC_WRITE: "updates it atomically",
}
#: A number in an argument is taken for a tensor's address only if the race is less than this far after it.
_LARGEST_TENSOR = 1 << 40


def unravel(number: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(number, shape)))


def program_id(number: int, grid: Grid) -> Any:
    return unravel(number, grid[::-1])[::-1]


def race_error(race: Race, sites: Sequence[Site], grid: Grid, arguments: Arguments) -> RaceError:
    earlier, later = sites[race.rival_site], sites[race.site]
    first, second = program_id(race.rival_program, grid), program_id(race.program, grid)
    places = dict.fromkeys(_place(race.address, site, arguments) for site in (earlier, later))
    subject = f"race on {', which is '.join(places)}"
    if first == second:
        one, other = (list(unravel(lane, later.shape)) for lane in race.lanes)
        lanes = f"lanes {one} and {other} of one store in program {first}"
        return RaceError(f"{subject}: {lanes} write different values to it", later.span)
    if earlier.access is later.access:
        what = f"programs {first} and {second} write different values to it"
    else:
        what = f"program {first} {_VERBS[earlier.access]} and program {second} {_VERBS[later.access]}"
    lines = [
        f"{subject}: {what}, and no atomics order the two",
        f"Program {first} {_VERBS[earlier.access]} here:",
    ]
    lines += [earlier.span.render()] if earlier.span else []
    lines += [f"Program {second} {_VERBS[later.access]} here:"]
    return RaceError("\n".join(lines), later.span, earlier.span)


def _place(address: int, site: Site, arguments: Arguments) -> str:
    holders = [k for k, extent in enumerate(arguments.extents) if extent and extent[0] <= address < extent[1]]
    own = site.parameters or ()
    candidates = [k for k in own if k in holders] or sorted(
        own, key=lambda k: (address - arguments.values[k]) % 2**64
    )
    for position in candidates or holders:
        pointee = DType.named(arguments.types[position]).pointee
        element = (address - arguments.values[position]) // (pointee.bytes if pointee else site.width)
        return f"element {element} of the argument {arguments.names[position]!r}"
    start, source = max(_starts(address, arguments), key=lambda pair: pair[0], default=(0, ""))
    if address - start < _LARGEST_TENSOR and source:
        return f"element {(address - start) // site.width} from the address in {source}"
    return "an element outside the arguments"


def _starts(address: int, arguments: Arguments) -> Iterator[tuple[int, str]]:
    """The nearest number below `address` in each argument that could hold addresses, and where that is."""
    for value, extent, name, type in zip(*arguments, strict=True):
        if type in ("i64", "u64") and value <= address:
            yield value, f"the argument {name!r}"
        elif extent and extent[0] < extent[1] and (type in ("*i64", "*u64") or type.startswith("**")):
            words = bytes_at(extent[0], (extent[1] - extent[0]) // 8 * 8).view(np.uint64)
            index = int(np.argmin(np.uint64(address) - words))
            if (start := int(words[index])) <= address:
                yield start, f"element {index + (extent[0] - value) // 8} of the argument {name!r}"
