"""The order in which divergent threads take their turns, so that they meet again as early as they can."""

from __future__ import annotations

import math

from terrazzo.simulator.syntax import Function

Rank = tuple[float, ...]


def rank_blocks(function: Function) -> tuple[dict[str, Rank], dict[str, Rank]]:
    """A rank for each block, and for the back edges of each loop, by its header.

    A block ranks after those that lead to it, a loop's back edges after all its blocks, and its exits after
    those. Running the threads with the lowest rank first therefore makes the others wait where paths join.
    """
    successors = {label: function.successors(label) for label in function.blocks}
    order = _reverse_postorder(successors)
    position = {label: index for index, label in enumerate(order)}
    predecessors: dict[str, list[str]] = {label: [] for label in order}
    for label in order:
        for successor in successors[label]:
            predecessors[successor].append(label)
    # Threads that can only trap go first, so that the others do not miss them at a barrier.
    returns = [label for label in order if function.blocks[label][-1].startswith("ret")]
    returning = _reaching(returns, predecessors, position, 0)
    loops: dict[str, Rank] = {label: (label in returning,) for label in order}
    back_edges = {}
    for header in order:
        start = position[header]
        latches = [label for label in predecessors[header] if position[label] >= start]
        if not latches:
            continue
        for label in {header, *_reaching(latches, predecessors, position, start + 1)}:
            loops[label] += (start,)
        back_edges[header] = (*loops[header], math.inf)
    return {label: (*loops[label], position[label]) for label in order}, back_edges


def _reaching(
    ends: list[str], predecessors: dict[str, list[str]], position: dict[str, int], first: int
) -> set[str]:
    """The blocks that lead to one of `ends` by way of none before the position `first`."""
    found, pending = set(), list(ends)
    while pending:
        if (label := pending.pop()) not in found and position[label] >= first:
            found.add(label)
            pending += predecessors[label]
    return found


def _reverse_postorder(successors: dict[str, list[str]]) -> list[str]:
    entry = next(iter(successors))
    finished, seen, stack = [], {entry}, [(entry, iter(successors[entry]))]
    while stack:
        label, remaining = stack[-1]
        following = next((successor for successor in remaining if successor not in seen), None)
        if following is None:
            finished.append(label)
            stack.pop()
        else:
            seen.add(following)
            stack.append((following, iter(successors[following])))
    return finished[::-1]
