"""Reading SASS and AMDGCN: a kernel's main loop, and its matrix instructions."""

import math
import re

#: A branch's target, or a function that was not inlined. The assembler's own routines are left out.
_TARGET = re.compile(r"\.L\w+|(?<![\w$])\$(?!__internal)[\w$]+")
_LABEL = re.compile(rf"({_TARGET.pattern}):")
_SASS = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;")
_AMDGCN = re.compile(r"\t([a-z]+_[^;]*)")
_BRANCH = re.compile(r"(?:@\S+ )?(?:BRA|BRX|CALL\.REL|s_c?branch)")
_UNCONDITIONAL = re.compile(r"BRA `|BRX|EXIT|RET|s_branch|s_endpgm")
MATRIX = re.compile(r"\b(?:(?:UTC)?[HIQDO]G?MMA\b|v_mfma|v_wmma)")
_SHAPE = re.compile(r"(\d+)x(\d+)x(\d+)|MMA\.(16|8)(8)(\d+)")
_ACCESS = re.compile(r"\b(?:LD[GS]|ST[GS]|global_|buffer_(?:load|store)|flat_|ds_)")
_PART_OF_ATOMIC = re.compile(r"\.CAS\b|cmpswap|s_ff1_")
BARRIER = re.compile(r"\b(?:BAR\.|s_barrier\b)")


def _instructions(text):
    """The instructions, and the position of each label."""
    instructions, labels = [], {}
    for line in text.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif match := _SASS.match(line) or _AMDGCN.match(line):
            instructions.append(" ".join(match[1].split()))
    return instructions, labels


def _loops(instructions, labels):
    """The positions that can be reached, and those in each natural loop."""

    def successors(at):
        text = instructions[at]
        targets = [labels[name] for name in _TARGET.findall(text)] if _BRANCH.match(text) else []
        return [to for to in targets + [at + 1] * (not _UNCONDITIONAL.match(text)) if to < len(instructions)]

    predecessors, latches, path = {0: []}, {}, {0: iter(successors(0))}
    while path:
        at = next(reversed(path))
        if (to := next(path[at], None)) is None:
            del path[at]
            continue
        if to in path:
            latches.setdefault(to, []).append(at)
        elif to not in predecessors:
            path[to] = iter(successors(to))
        predecessors.setdefault(to, []).append(at)
    loops = []
    for header, pending in latches.items():
        loops.append(body := {header})
        while pending:
            if (at := pending.pop()) not in body:
                body.add(at)
                pending += predecessors[at]
    return set(predecessors), loops


def _only_waits(loop):
    """Whether it spins on an mbarrier, or for columns of tensor memory."""
    return len(loop) < 16 and any("TRYWAIT" in text or "UTCATOMSWS" in text for text in loop)


def _is_one_atomic(loop):
    """Whether it only repeats a compare-and-swap, or sums a wave's lanes for one atomic."""
    has_other_accesses = any(_ACCESS.search(text) and "_atomic_" not in text for text in loop)
    return not has_other_accesses and any(_PART_OF_ATOMIC.search(text) for text in loop)


def kernel_and_main_loop(text):
    """The instructions that can be reached, and those of the main loop.

    That is the innermost loop with the most matrix products, or else the longest loop, or else the kernel.
    """
    instructions, labels = _instructions(text)
    everything, loops = _loops(instructions, labels)
    texts = ([instructions[at] for at in loop] for loop in loops)
    loops = [loop for loop, x in zip(loops, texts, strict=True) if not (_only_waits(x) or _is_one_atomic(x))]
    products = {at for at in everything if MATRIX.search(instructions[at])}
    busy = [loop for loop in loops if loop & products]
    innermost = [loop for loop in busy if not any(other < loop for other in busy)]
    chosen = max(innermost or loops or [everything], key=lambda loop: (len(loop & products), len(loop)))
    return ([instructions[at] for at in sorted(part)] for part in (everything, chosen))


def multiplications(instruction):
    """How many a matrix instruction makes for one warp."""
    if not (shape := MATRIX.search(instruction) and _SHAPE.search(instruction)):
        return 0
    return math.prod(int(side) for side in shape.groups() if side) // (4 if "GMMA" in instruction else 1)
