"""What the monitor must do at each site of a launch, given which of its arguments overlap.

Most accesses need nothing. A load from memory that the kernel never writes cannot race, and neither can an
atomic on memory that only atomics touch.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from ctypes import c_bool
from typing import Any, NamedTuple

from terrazzo.runtime.checks.layout import Access, Duties
from terrazzo.runtime.checks.sites import Site

#: For each parameter, a number that it shares with those that it overlaps. None if its extent is unknown.
Groups = tuple[int | None, ...]


class Arguments(NamedTuple):
    """A launch's arguments, with an entry in each field for each parameter of the IR."""

    values: Sequence[Any]
    extents: Sequence[tuple[int, int] | None]
    names: Sequence[str]
    types: Sequence[str]

    def groups(self) -> Groups:
        groups: list[int | None] = [None] * len(self.values)
        group = end = 0
        for extent, position in sorted((extent, k) for k, extent in enumerate(self.extents) if extent):
            group = group if extent[0] < end else position
            groups[position], end = group, max(end, extent[1])
        return tuple(groups)


class Purpose(enum.Enum):
    """What a run is for. All but `FINAL` save what they overwrite, so that they can be undone."""

    #: To show that no two programs conflict, in which case their order does not matter.
    UNORDERED = enum.auto()
    #: To find races that the final run hides: programs that take a lock in one order may happen to be
    #: ordered in all else that they do. The last program runs first, and a program yields between two
    #: releases, so that others see its flags in every state.
    TRIAL = enum.auto()
    #: To give the results. A program yields before it draws another job, or the first would take them all.
    FINAL = enum.auto()


class Plan:
    """The duties for one kind of run.

    `races` asks for the shadow and the clocks. `replays` asks that the final run save the bytes that it
    overwrites, if the kernel may also read them.
    """

    def __init__(
        self, sites: Sequence[Site], races: bool, replays: bool, groups: Groups, purpose: Purpose
    ) -> None:
        self.purpose, orders = purpose, races and purpose is not Purpose.UNORDERED
        reach = [_reach(site, groups) for site in sites]

        def meeting(condition: Callable[[Site], bool]) -> list[bool]:
            """Whether each site may touch the same bytes as one that meets the condition."""
            reached = {
                group for site, each in zip(sites, reach, strict=True) if condition(site) for group in each
            }
            return [
                bool(reached) and (None in reached or None in each or bool(each & reached)) for each in reach
            ]

        def rivals_of(kind: Access) -> list[bool]:
            return meeting(lambda site: kind.conflicts_with(site.access))

        def yields(site: Site, is_acquired: bool) -> bool:
            return (
                site.releases and is_acquired and not site.polls if purpose is Purpose.TRIAL else site.draws
            )

        rivalled = {kind: rivals_of(kind) for kind in Access}
        written, read = meeting(lambda x: x.access.writes), meeting(lambda x: x.access is not Access.WRITE)
        released, acquired = meeting(lambda x: x.releases), meeting(lambda x: x.acquires)
        duties = [
            Duties(
                site.access,
                site.width,
                shadowed=races and rivalled[site.access][k],
                journaled=site.access.writes and (purpose is not Purpose.FINAL or (replays and read[k])),
                acquires=orders and site.acquires and released[k],
                releases=orders and site.releases and acquired[k],
                compares=site.is_compare_and_swap,
                polls=site.polls and written[k],
                yields=races and yields(site, acquired[k]),
            )
            for k, site in enumerate(sites)
        ]
        self.duties = (Duties * len(duties))(*duties)
        #: For each site, whether the kernel must tell the monitor of it at all.
        self.watched = (c_bool * len(duties))(
            *(any((x.shadowed, x.journaled, x.acquires, x.releases, x.polls, x.yields)) for x in duties)
        )
        self.is_idle, self.gives_way = not any(self.watched), any(x.polls or x.yields for x in duties)
        #: The most lanes that one atomic has, of those that order programs.
        ordering = (site for site, x in zip(sites, duties, strict=True) if x.acquires or x.releases)
        self.ordering_lanes = max((math.prod(site.shape) for site in ordering), default=0)


def _reach(site: Site, groups: Groups) -> set[int | None]:
    """With None if the site may touch any memory."""
    return {None} if site.parameters is None else {groups[position] for position in site.parameters}
