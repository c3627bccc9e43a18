"""The algebra and the swizzles, against counting element by element."""

import collections
import random

import numpy as np
import pytest
from terrazzo import ir
from terrazzo.codegen.simt import Layout
from terrazzo.codegen.simt.layouts import gf2, swizzle, views
from terrazzo.ir import ops

from . import paper


def random_layout(pick, size, hardware):
    bits = gf2.bits(size - 1) + [0] * pick.choice([0, 0, 2])
    return Layout.dealt(size, pick.sample(bits, len(bits)), hardware.lane_bits, hardware.warp_bits)


def test_independence_and_inverses():
    pick = random.Random(0)
    for _ in range(200):
        vectors = [pick.randrange(32) for _ in range(5)]
        chosen = gf2.independent(vectors)
        assert sorted(gf2.span(chosen)) == sorted(set(gf2.span(vectors)))
        assert gf2.span(vectors) == [gf2.apply(vectors, k) for k in range(32)]
        if len(chosen) == 5:
            assert [gf2.apply(gf2.invert(vectors), image) for image in gf2.span(vectors)] == list(range(32))


def test_every_element_has_exactly_one_first_owner():
    pick, hardware = random.Random(1), paper.chip("narrow")
    for _ in range(50):
        layout = random_layout(pick, 1 << pick.randrange(10), hardware)
        firsts = [thread for thread in range(hardware.threads) if not thread & layout.copy_mask]
        held = [gf2.apply(layout.threads, thread) + k for thread in firsts for k in layout.offsets]
        assert sorted(held) == list(range(layout.size))


@pytest.mark.parametrize(
    ("kind", "shapes", "attrs"),
    [
        (ops.broadcast, [(4, 1, 2)], {"shape": (4, 8, 2)}),
        (ops.broadcast, [()], {"shape": (2, 4)}),
        (ops.reshape, [(4, 8)], {"shape": (2, 2, 8)}),
        (ops.permute, [(2, 4, 8)], {"order": (2, 0, 1)}),
        (ops.slice_, [(2, 16, 4)], {"axis": 1, "start": 9, "size": 4, "step": 2}),
        (ops.concat, [(2, 4, 2)] * 4, {"axis": 1}),
    ],
)
def test_a_view_moves_elements_as_its_op_does(kind, shapes, attrs):
    op = ir.Op(kind, tuple(ir.Value(ir.Type(ir.types.i32, shape)) for shape in shapes), attrs)
    tiles = [1000 * k + np.arange(x.type.size).reshape(x.shape) for k, x in enumerate(op.operands)]
    view = views.view_of(op)
    pieces = gf2.span(view.choice)
    found = [
        1000 * pieces.index(index & sum(view.choice)) + (gf2.apply(view.matrix, index) | view.start)
        for index in range(op.result.type.size)
    ]
    assert found == kind.evaluate(op, tiles)[0].ravel().tolist()


def most_words_in_a_bank(shared, transfer, unit, hardware):
    together = min(4 * hardware.shared_banks // max(transfer.size, 4), hardware.warp_size)
    starts = [shared.position(gf2.apply(transfer.lanes, lane)) * unit for lane in range(together)]
    assert all(start % transfer.size == 0 for start in starts)
    words = {(start + byte) // 4 for start in starts for byte in range(transfer.size)}
    return max(collections.Counter(word % hardware.shared_banks for word in words).values())


@pytest.mark.parametrize("name", ["narrow", "wide"])
@pytest.mark.parametrize("unit", [1, 2, 4, 8])
def test_any_two_layouts_meet_without_bank_conflicts(name, unit):
    pick, hardware = random.Random(unit), paper.chip(name)
    for _ in range(60):
        size = 1 << pick.randrange(13)
        writer, reader = (random_layout(pick, size, hardware) for _ in range(2))
        written, read = (tuple(gf2.bits(layout.register_mask)) for layout in (writer, reader))
        shared = swizzle.swizzled(writer, reader, read, unit, hardware)
        assert sorted(gf2.span(shared.positions)) == list(range(size))
        assert [shared.position(bit) for bit in shared.vector] == gf2.bits((1 << len(shared.vector)) - 1)
        write = swizzle.plain_transfer(shared.vector, writer, written, unit)
        for transfer in (write, swizzle.read_transfer(shared.vector, reader, read, unit, hardware)):
            assert most_words_in_a_bank(shared, transfer, unit, hardware) == 1
