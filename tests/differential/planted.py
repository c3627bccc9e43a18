"""Faults planted in the running compiler, for generated kernels to catch.

`python -m tests.differential.planted [NAME...]` finds the first seed that catches each miscompile.
"""

import contextlib
import gc
import importlib
import inspect
import sys
from types import CodeType, FunctionType

from .compare import LEVELS, REVERSED, examine_each
from .dealt import Dealt
from .kernels import Statements, generate
from .short import Short
from .tiled import Tiled

PASSES, SIMT, CPU = "terrazzo.passes", "terrazzo.codegen.simt", "terrazzo_cpu.emit"
HOST, WIDE = LEVELS[0], LEVELS[-1]

#: The module, some text that is in it once, what takes its place, and a stage and a seed that show it.
MISCOMPILES = {
    "a remainder is taken not to wrap": (
        f"{PASSES}.affine",
        " & (greatest - passed < divisor.base)",
        "",
        "recover_accesses",
        1,
    ),
    "a mask loses its last element": (
        f"{PASSES}.recover",
        " - (op.kind is ops.le)",
        "",
        "recover_accesses",
        0,
    ),
    "a pointer moves the wrong way": (
        f"{PASSES}.loop_offsets",
        "ops.sub if step.kind is ops.sub else ",
        "",
        "carry_offsets",
        24,
    ),
    "a load leaves its loop": (f"{PASSES}.hoist", "op.kind.reads or ", "", "hoist_invariants", 17),
    "accesses are taken not to overlap": (f"{CPU}.alias_checks", "loops.w.both(*tests)", "TRUE", HOST, 0),
    "a tail is not filled in": (
        f"{CPU}.tail_tracker",
        "w.count(done, stop, lanes)",
        "w.count(stop, stop, lanes)",
        HOST,
        1,
    ),
    "a sum miscounts its tail": (
        f"{CPU}.combine",
        "self.loops.size, last)",
        "self.loops.size + 1, last)",
        HOST,
        1,
    ),
    "a run outlasts its period": (
        f"{CPU}.run_lengths",
        "ordinary, left, 1)",
        "ordinary, index(_ENDLESS), 1)",
        HOST,
        23,
    ),
    "padding joins a reduction": (
        f"{SIMT}.passes.padding",
        "inside.where(operands[0], identity).value",
        "operands[0]",
        "nvidia",
        1,
    ),
    "shared memory gets no barrier": (
        f"{SIMT}.passes.barriers",
        "and overlap and not same_thread",
        "and False",
        "nvidia",
        2,
    ),
    "global memory gets no barrier": (
        f"{SIMT}.passes.barriers",
        "elif _global_conflict(old, new)",
        "elif False",
        "amd",
        0,
    ),
}
#: The same, for the seeds of `Tiled`.
IN_TILED_KERNELS = {
    "a tile is borrowed past a store": (
        "terrazzo_cpu.schedule.borrowing",
        "unharmed.clear()",
        "pass",
        HOST,
        3,
    ),
    "a masked tile is borrowed": (f"{CPU}.borrowing", "w.both(*tests)", "w.both()", HOST, 8),
    "a product skips the rows of its right operand": (
        "terrazzo_cpu.schedule.extents",
        "(*batch, None, panels)",
        "(*batch, rows, panels)",
        HOST,
        18,
    ),
    "the last live row is left out": (
        "terrazzo_cpu.passes.early_bounds",
        "(size,)) + 1)",
        "(size,)) + 0)",
        HOST,
        3,
    ),
    "a thin product forgets its start": (
        f"{CPU}.thin_dot",
        "    _start_sums(context, dot, rows, columns)",
        "",
        HOST,
        125,
    ),
    "a turned sum keeps its axis": (
        "terrazzo_cpu.passes.orientation",
        'order.index(gone := op.attrs["axis"])',
        '(gone := op.attrs["axis"])',
        HOST,
        1,
    ),
    "a loop of two trips runs once": (
        "terrazzo_cpu.passes.straightening",
        "start + step",
        "start + 3 * step",
        HOST,
        4,
    ),
    "a masked term joins an early sum": (
        "terrazzo_cpu.passes.early_reductions",
        "        if choice:",
        "        if False:",
        HOST,
        37,
    ),
    "programs beyond the grid run": (
        "terrazzo_cpu.passes.coarsening",
        "(count - number)",
        "(count + 9)",
        HOST,
        4,
    ),
    "programs that use their numbers are joined": (
        "terrazzo_cpu.passes.coarsening",
        " and not others else None",
        " else None",
        HOST,
        97,
    ),
    "any padding stops a sum": (
        "terrazzo_cpu.schedule.zero_padding",
        "number == 0 and ",
        "number is not None and ",
        HOST,
        8,
    ),
    "masked neighbours share a swap": (f"{CPU}.atomics", "w.all_of(mask)", "w.any_of(mask)", HOST, 13),
}
#: And for those of `Dealt`.
IN_DEALT_KERNELS = {
    "trips are taken to be independent": (
        "terrazzo_cpu.passes.independence",
        "if one in stores or other in stores",
        "if one in stores and other in stores",
        REVERSED,
        41,
    ),
    "a chunk loads what another has stored": (
        "terrazzo_cpu.passes.independence",
        " & hull.misses(whole[store])",
        "",
        HOST,
        2,
    ),
    "each chunk counts the first sum": (
        "terrazzo_cpu.passes.splitting",
        ".value) != 0",
        ".value) is None",
        HOST,
        5,
    ),
    "a chunk's counter starts afresh": (
        "terrazzo_cpu.passes.splitting",
        "counter + first",
        "counter + 0 * first",
        HOST,
        5,
    ),
    "a partial step outruns its run": (f"{CPU}.row", "w.below(current, stop, lanes)", "TRUE", HOST, 24),
    "a careful step goes over old lanes": (
        f"{CPU}.row",
        "w.below(current, done, lanes)",
        "w.below(current, current, lanes)",
        HOST,
        65,
    ),
    "a waiting sum is dropped": (
        f"{CPU}.scattered_sums",
        "            self._add(slot)",
        "            pass",
        HOST,
        6,
    ),
}
#: And of `Short`.
IN_SHORT_KERNELS = {
    "a short row loses its mask": (f"{CPU}.nest", "ones, bounds=bounds)", "ones)", WIDE, 0),
    "masked stores are woven together": (f"{CPU}.store", " and masks[even].known", "", WIDE, 12),
    "a divisor of -1 is taken for 1": (f"{CPU}.vectors", "return signed,", "return quotients,", HOST, 1),
    "a stride of -1 is taken for 0": (f"{CPU}.vectors", "ops.eq, step, 0)", "ops.le, step, 0)", HOST, 14),
    "a careful step trusts its guard": (f"{CPU}.accesses", "evaluator.get(guard)", "w.both()", HOST, 8),
}
_STYLES = {Tiled: IN_TILED_KERNELS, Dealt: IN_DEALT_KERNELS, Short: IN_SHORT_KERNELS}
MISCOMPILES |= IN_TILED_KERNELS | IN_DEALT_KERNELS | IN_SHORT_KERNELS


def style_for(name):
    return next((style for style, names in _STYLES.items() if name in names), Statements)


def _changes(old, new):
    """The pairs of code objects that differ."""
    nested = ([x for x in code.co_consts if isinstance(x, CodeType)] for code in (old, new))
    for before, after in zip(*nested, strict=False):
        if before != after:
            yield before, after
            yield from _changes(before, after)


@contextlib.contextmanager
def planted(module, right, wrong):
    """Within this, the functions of `module` are as if its text had `wrong` in the place of `right`."""
    module = importlib.import_module(module)
    text = inspect.getsource(module)
    assert text.count(right) == 1 and right.count("\n") == wrong.count("\n")
    versions = (compile(x, module.__file__, "exec") for x in (text, text.replace(right, wrong)))
    changes = {(old.co_name, old.co_firstlineno): new for old, new in _changes(*versions)}
    functions = [x for x in gc.get_referrers(vars(module)) if isinstance(x, FunctionType)]
    originals = {
        x: x.__code__ for x in functions if (x.__code__.co_name, x.__code__.co_firstlineno) in changes
    }
    assert originals
    try:
        for function, code in originals.items():
            function.__code__ = changes[code.co_name, code.co_firstlineno]
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code


if __name__ == "__main__":
    for name in sys.argv[1:] or MISCOMPILES:
        *change, stage, _ = MISCOMPILES[name]
        verdicts = examine_each([generate(seed, style=style_for(name)) for seed in range(200)], only=[stage])
        with planted(*change), contextlib.closing(verdicts):
            seed = next((seed for seed, verdict in enumerate(verdicts) if verdict.is_fault), "MISSED")
        print(f"{name}: {seed}", flush=True)
