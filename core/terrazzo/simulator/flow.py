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
    loops: dict[str, Rank] = dict.fromkeys(order, ())
    back_edges = {}
    for header in order:
        pending = [label for label in predecessors[header] if position[label] >= position[header]]
        if not pending:
            continue
        body = {header}
        while pending:
            if (label := pending.pop()) not in body and position[label] > position[header]:
                body.add(label)
                pending += predecessors[label]
        for label in body:
            loops[label] += (position[header],)
        back_edges[header] = (*loops[header], math.inf)
    return {label: (*loops[label], position[label]) for label in order}, back_edges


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
