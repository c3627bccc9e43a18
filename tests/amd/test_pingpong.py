"""The schedule `pingpong`, simulated."""

import re

import pytest
from amd_products import main_loop, multiply
from terrazzo import simulator
from terrazzo.plugin import OptionError
from terrazzo_amd.backend import HIPOptions
from terrazzo_amd.pingpong.schedule import take_turns

TURN = ["s_barrier", "s_setprio 1", "v_mfma", "s_setprio 0", "s_barrier"]


def outline(kernel):
    """The loop's barriers and priorities, and its runs of products and of reads."""
    words = re.findall(r"^(s_barrier|s_setprio \d|v_mfma|ds_read|ds_write)", main_loop(kernel), re.M)
    return [word for word, last in zip(words, [None, *words], strict=False) if word != last]


def test_eight_waves_take_turns(simulate):
    simulate("gfx950")
    for depth in (0, 16, 336):
        kernel = multiply((100, 48, depth), (128, 64, 64), num_warps=8, num_stages=3, schedule="pingpong")
    assert kernel.metadata.applied_schedule == "pingpong"
    assert outline(kernel) == ["ds_read", *TURN]


def test_with_one_buffer_they_take_two_turns_in_a_trip(simulate):
    simulate("gfx942")
    for depth in (0, 16, 336):
        kernel = multiply((100, 48, depth), (128, 64, 64), num_warps=8, schedule="pingpong")
    assert outline(kernel) == ["ds_write", *TURN, "ds_read", *TURN]


def test_turns_need_both_barriers_between_a_wait_and_the_reads(simulate, monkeypatch, tmp_path):
    def wait_late(program):
        take_turns(program)
        (body,) = (op.regions[0].ops for op in program.function.body.ops if op.regions)
        body.insert(-1, body.pop([op.kind.name for op in body].index("simt.wait")))

    simulate("gfx950")
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("terrazzo_amd.lowering.take_turns", wait_late)
    with pytest.raises(simulator.RaceError):
        multiply((16, 16, 336), (64, 64, 64), num_warps=8, num_stages=3, schedule="pingpong")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_other_loops_on_cdna_only_give_their_products_priority(simulate, arch):
    simulate(arch)
    kernel = multiply((32, 32, 80), (32, 32, 32), schedule="overlap+pingpong")
    assert kernel.metadata.applied_schedule == ("pingpong" if arch == "gfx942" else "")
    assert (outline(kernel)[-3:] == ["s_setprio 1", "v_mfma", "s_setprio 0"]) == (arch == "gfx942")


@pytest.mark.parametrize("schedule", [True, "ping-pong", "pingpong+overlapp"])
def test_a_schedule_that_no_vendor_has_is_an_error(simulate, schedule):
    simulate("gfx950")
    with pytest.raises(OptionError, match="schedule must be one of 'pingpong'"):
        multiply((16, 16, 16), (16, 16, 16), schedule=schedule)


def test_nvidias_schedules_are_accepted():
    names = pytest.importorskip("terrazzo_nvidia.schedules").SCHEDULES
    assert HIPOptions(schedule="+".join(names)).schedule
