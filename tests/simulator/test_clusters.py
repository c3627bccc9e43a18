"""Clusters, in forms that Triton does not emit, against what NVIDIA's manual says."""

import numpy as np
import pytest
import terrazzo
from terrazzo import simulator
from terrazzo.plugin import Target
from terrazzo.runtime.driver import simulated_chip

pytest.importorskip("terrazzo_nvidia")

#: `own` is a word for each thread, `full` an mbarrier, and `theirs` and `remote` the same in the other block.
PRELUDE = """
mov.u32 t, %tid.x; mov.u32 rank, %cluster_ctarank; xor.b32 other, rank, 1;
setp.eq.u32 first, t, 0; setp.eq.u32 leads, rank, 0; mad.lo.u32 own, t, 4, $2; add.u32 full, $2, 1024;
mapa.shared::cluster.u32 theirs, own, other; mapa.shared::cluster.u32 remote, full, other;
"""
ARRIVE, WAIT, RELAXED = "barrier.cluster.arrive;", "barrier.cluster.wait;", "barrier.cluster.arrive.relaxed;"
SYNC = ARRIVE + WAIT
WRITE, PUSH = "st.shared.b32 [own], rank;", "st.shared::cluster.b32 [theirs], rank;"
READ, PULL = "ld.shared.b32 $0, [own];", "ld.shared::cluster.b32 $0, [theirs];"
INIT = "@first mbarrier.init.shared.b64 [full], 1;"
SIGNAL = "bar.sync 0; @first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote];"
AWAIT = "mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [full], 0;"
PUT, GET = "@leads st.global.b32 [$1], 9;", "ld.global.b32 $0, [$1];"


def launch(ptx, blocks=2, programs=1, chip=90):
    """For each block of two warps, what its threads leave in `$0`."""
    text = f"""
target datalayout = "e-p3:32:32"
@shared = external addrspace(3) global [0 x i8], align 16
define ptx_kernel void @kernel(ptr addrspace(1) %data, ptr addrspace(1) %results) {{
  %out = call i32 asm "{" ".join((PRELUDE + ptx).split())}", "=r,l,r"(ptr addrspace(1) %data, ptr addrspace(3) @shared)
  %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %b = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %place = getelementptr [64 x i32], ptr addrspace(1) %results, i32 %b, i32 %t
  store i32 %out, ptr addrspace(1) %place
  ret void
}}"""  # noqa: E501
    data, results = np.zeros(1, np.uint32), np.zeros((programs * blocks, 64), np.uint32)
    kernel = simulator.Kernel(text, simulated_chip(Target("cuda", chip, 32)), 2, shared=1032, blocks=blocks)
    kernel((programs,), 0, [data.ctypes.data, results.ctypes.data])
    assert (results == results[:, :1]).all()
    return results[:, 0].tolist()


@pytest.mark.parametrize(
    ("register", "expected"),
    [
        ("cluster_ctarank", [0, 1] * 3),
        ("cluster_nctaid.x", [2] * 6),
        ("clusterid.x", [0, 0, 1, 1, 2, 2]),
        ("nclusterid.x", [3] * 6),
        ("nctaid.x", [6] * 6),
        ("ntid.x", [64] * 6),
    ],
)
def test_special_registers(register, expected):
    assert launch(f"mov.u32 $0, %{register};", programs=3) == expected


@pytest.mark.parametrize(
    "ptx",
    [
        WRITE + SYNC + PULL + SYNC,
        SYNC + PUSH + SYNC + READ,
        WRITE + "fence.acq_rel.cluster;" + RELAXED + WAIT + PULL + RELAXED + WAIT + WRITE + SYNC,
        INIT + SYNC + PUSH + SIGNAL + AWAIT + READ,
    ],
)
def test_blocks_swap_their_ranks(ptx):
    assert launch(ptx, blocks=4) == [1, 0, 3, 2]


def test_a_cluster_barrier_orders_global_memory():
    assert launch(PUT + SYNC + GET) == [9, 9]


@pytest.mark.parametrize(
    ("ptx", "error", "message"),
    [
        (PUSH + SYNC + READ, simulator.RaceError, "has started"),
        (WRITE + SYNC + PULL, simulator.RaceError, "may exit before"),
        (WRITE + SYNC + PULL + ARRIVE, simulator.RaceError, "may exit before"),
        (SYNC + WRITE + "bar.sync 0;" + PULL + SYNC, simulator.RaceError, "no barrier"),
        (WRITE + SYNC + PULL + "bar.sync 0;" + WRITE + SYNC, simulator.RaceError, "no barrier"),
        (ARRIVE + WRITE + WAIT + PULL + SYNC, simulator.RaceError, "no barrier"),
        (WRITE + RELAXED + WAIT + PULL + SYNC, simulator.RaceError, "no barrier"),
        (SYNC + INIT + SIGNAL + AWAIT, simulator.RaceError, "no barrier"),
        (PUT + "bar.sync 0;" + GET, simulator.RaceError, "race in global memory"),
        (PUT + RELAXED + WAIT + GET, simulator.RaceError, "race in global memory"),
        (SYNC + PULL + SYNC, simulator.UninitializedReadError, "nothing has written"),
        (SYNC + "ld.shared.b32 $0, [own+1032];", simulator.OutOfBoundsError, "which has 1032"),
        (
            "mapa.shared::cluster.u32 theirs, own, 2;" + PULL,
            simulator.OutOfBoundsError,
            "block 2 of a cluster",
        ),
        (ARRIVE + ARRIVE, simulator.DivergenceError, "twice"),
        (WAIT, simulator.DivergenceError, "has not arrived"),
        (INIT + SYNC + f"@leads {ARRIVE} @leads {WAIT} {AWAIT}", simulator.DivergenceError, "threads wait"),
    ],
)
def test_what_is_reported(ptx, error, message):
    with pytest.raises(error, match=message):
        launch(ptx)


def test_a_barrier_does_not_wait_for_a_block_that_has_exited():
    assert launch(f"@leads {ARRIVE} @leads {WAIT} mov.u32 $0, rank;") == [0, 1]


@pytest.mark.parametrize(("chip", "blocks"), [(80, 2), (90, 32), (120, 16)])
def test_sizes_that_the_chip_refuses(chip, blocks):
    with pytest.raises(terrazzo.OutOfResources, match="blocks in a cluster"):
        launch(SYNC, blocks, chip=chip)
