"""Work in the background, in forms that Triton does not emit, against what the vendors' manuals say."""

import numpy as np
import pytest
from terrazzo import simulator
from terrazzo.plugin import Target
from terrazzo.runtime.driver import simulated_chip

pytest.importorskip("terrazzo_nvidia")

WORDS = np.arange(1024, dtype=np.uint32)
#: `first` is thread 0, `low` warp 0, and `at` four bytes for each thread.
PRELUDE = "mov.u32 t, %tid.x; setp.eq.u32 first, t, 0; setp.lt.u32 low, t, 32; shl.b32 at, t, 2;"
START = "@first mbarrier.init.shared.b64 [8192], 1; bar.sync 0;"
COPY = "@first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [0], [$1], 256, [8192];"
LOAD = f"@first mbarrier.arrive.expect_tx.shared.b64 _, [8192], 256; {COPY}"
WAIT = "mbarrier.try_wait.parity.shared.b64 done, [8192], 0;"
STORE = "@first cp.async.bulk.global.shared::cta.bulk_group [$1], [0], 256; cp.async.bulk.commit_group;"
FENCE, DRAIN = "fence.proxy.async;", "cp.async.bulk.wait_group.read 0;"
WRITE, READ = "st.shared.b32 [at], 7;", "ld.shared.b32 $0, [at];"
FILL, COMPLETE = f"{WRITE}{FENCE} bar.sync 0;", "cp.async.bulk.wait_group 0;"
PUT, GET = "@!low st.global.b32 [$1], 9;", "ld.global.b32 $0, [$1];"


def launch(body, data=WORDS, warps=2, attributes=""):
    """Returns each thread's `%out`, and what has become of `data`."""
    text = f"""
define ptx_kernel void @kernel(ptr addrspace(1) %data, ptr addrspace(1) %results) {attributes} {{
  %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  {body}
  %place = getelementptr i32, ptr addrspace(1) %results, i32 %t
  store i32 %out, ptr addrspace(1) %place
  ret void
}}"""
    data, results = data.copy(), np.zeros(32 * warps, np.uint32)
    kernel = simulator.Kernel(text, simulated_chip(Target("cuda", 90, 32)), warps, shared=16384)
    kernel((1,), 0, [data.ctypes.data, results.ctypes.data])
    return results, data


def asm(ptx, name="out"):
    return f'%{name} = call i32 asm "{PRELUDE} {ptx}", "=r,l"(ptr addrspace(1) %data)\n'


def test_a_load_lands_with_its_phase():
    np.testing.assert_array_equal(launch(asm(START + LOAD + WAIT + READ))[0], WORDS[:64])


def test_a_barrier_passes_on_what_one_warp_has_waited_for():
    np.testing.assert_array_equal(launch(asm(f"{START}{LOAD} @low {WAIT} bar.sync 0; {READ}"))[0], WORDS[:64])


@pytest.mark.parametrize("order", [f"{FENCE} bar.sync 0;", f"bar.sync 0; @first {FENCE}"])
def test_a_proxy_fence_may_be_on_either_side_of_the_barrier(order):
    data = launch(asm(WRITE + order + STORE + DRAIN))[1]
    np.testing.assert_array_equal(data, np.where(WORDS < 64, 7, WORDS))


def test_a_store_is_in_global_memory_after_a_full_wait():
    assert set(launch(asm(f"{FILL}{STORE}{COMPLETE} bar.sync 0; {GET}"))[0]) == {7}


@pytest.mark.parametrize("fence", [FENCE, "fence.proxy.async.global;"])
def test_a_load_sees_global_memory_through_a_fence(fence):
    assert launch(asm(f"{PUT}{fence}{START}{LOAD}{WAIT}{READ}"))[0][0] == 9


@pytest.mark.parametrize(
    ("ptx", "message"),
    [
        (f"{START}{LOAD} bar.sync 0; {READ}", "reads byte 0 before the wait for the asynchronous copy"),
        (f"{START}{LOAD} @low {WAIT}{READ}", "thread 32 reads byte 128 before the wait"),
        (f"{START}{LOAD}{WRITE}", "writes byte 0 before the wait"),
        (f"{START}{LOAD}{COPY}", "writes byte 0 before the wait"),
        (f"{START}{LOAD}{WAIT}{READ}{LOAD}", "which thread .* read, with no barrier"),
        (f"{START}{LOAD}{WAIT}{READ} bar.sync 0; {LOAD}", "no proxy fence since its read"),
        (f"{START}{LOAD}", "the program ends before the wait for the asynchronous copy"),
        (f"{WRITE}{START}{LOAD}", "no proxy fence"),
        (f"{WRITE} bar.sync 0; {STORE}", "no proxy fence"),
        (f"{WRITE} @low {FENCE} bar.sync 0; {STORE}", "thread 32 wrote, with no proxy fence"),
        (f"{FENCE}{WRITE} bar.sync 0; {STORE}", "no proxy fence"),
        (f"{WRITE} fence.proxy.async.global; bar.sync 0; {STORE}", "no proxy fence"),
        (f"{WRITE}{FENCE}{STORE}", "thread 32 wrote, with no barrier"),
        (f"{WRITE}{FENCE} bar.sync 0; {STORE} bar.sync 0; {WRITE}", "before warp 0's wait"),
        (f"{WRITE}{FENCE} bar.sync 0; {STORE}{DRAIN}{WRITE}", "no barrier after warp 0's wait"),
        (f"{WRITE}{FENCE} bar.sync 0; {STORE}", "the program ends before the wait for the asynchronous read"),
        (STORE, "nothing has written"),
        (f"{FILL}{STORE}{DRAIN} bar.sync 0; {GET}", "global memory: .* no wait for that asynchronous store"),
        (f"{FILL}{STORE}{DRAIN}{STORE}", "global memory: .* no wait for that asynchronous store"),
        (f"{START}{FILL}{STORE}{DRAIN}{LOAD}", "global memory: .* no wait for that asynchronous store"),
        (f"{FILL}{STORE}{COMPLETE}{GET}", "global memory: .* no barrier after the wait"),
        (f"{FILL}{GET}{STORE}", "global memory: this writes what was read, with no barrier"),
        (f"{PUT}{START}{LOAD}", "global memory: .* no proxy fence"),
        (f"{PUT} fence.proxy.async.shared::cta; {START}{LOAD}", "global memory: .* no proxy fence"),
        (f"{START}{PUT}{FENCE}{LOAD}", "global memory: .* no proxy fence and barrier"),
        (START + START, "initialised again"),
        (f"@first mbarrier.init.shared.b64 [8192], 1; {WAIT}", "no barrier"),
        (f"{START} st.shared.b32 [8192], 0; bar.sync 0; {WAIT}", "has been overwritten"),
        (START + WAIT, "wait for ever at the mbarrier at byte 8192, whose phase 0 lacks 1 of 1 arrivals"),
        (f"{START} @first mbarrier.arrive.shared.b64 _, [8192], 2;", "too much"),
    ],
)
def test_what_is_reported(ptx, message):
    with pytest.raises(simulator.SimulationError, match=message):
        launch(asm(ptx))


def test_warps_that_wait_at_one_instruction_for_different_barriers():
    """Warp 1 can go on only after warp 0 has."""
    body = asm("@first mbarrier.init.shared.b64 [8200], 1;" + START + LOAD, "started") + """
      %warp = lshr i32 %t, 5
      %steps = mul i32 %warp, 8
      %mine = add i32 %steps, 8192
      call void asm "mbarrier.try_wait.parity.shared.b64 done, [$0], 0;", "r"(i32 %mine)
    """  # fmt: skip
    results, _ = launch(body + asm("@first mbarrier.arrive.shared.b64 _, [8200];" + READ))
    np.testing.assert_array_equal(results, WORDS[:64])


def test_a_warp_meets_again_after_one_lane_has_waited():
    body = f"""{asm(START, "started")}
      switch i32 %t, label %meet [ i32 32, label %load  i32 0, label %wait ]
    wait:
      {asm(WAIT, "waited")}
      br label %meet
    load:
      {asm(LOAD.replace("@first", ""), "loaded")}
      br label %meet
    meet:
      {asm("bar.sync 0;" + READ)}"""
    np.testing.assert_array_equal(launch(body)[0], WORDS[:64])


def test_registers_are_traded_within_what_the_kernel_has():
    def trade(more):
        change = "@p setmaxnreg.dec.sync.aligned.u32 40; @!p setmaxnreg.inc.sync.aligned.u32"
        ptx = f"setp.lt.u32 p, t, 128; {change} {more};"
        launch(asm(ptx), warps=8, attributes='"nvvm.maxnreg"="128"')

    trade(216)
    with pytest.raises(simulator.DivergenceError, match="for ever for 224 registers"):
        trade(224)
    with pytest.raises(simulator.SimulationError, match="cannot raise 128 registers to 64"):
        trade(64)


def product(a_descriptor, b_descriptor, flags, data, after="wgmma.wait_group.sync.aligned 0;"):
    """The first of each thread's elements of a 64x16 product, of fp16 operands in the first 4096 bytes."""
    load = (START + LOAD + WAIT).replace("256", "4096")
    multiply = (
        "wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 "
        f"{{d, e, f, g, h, i, j, k}}, {a_descriptor}, {b_descriptor}, 0, {flags};"
        "wgmma.commit_group.sync.aligned;"
    )
    return launch(asm(f"{load}{multiply}{after} cvt.rzi.s32.f32 $0, d;"), data, warps=4)[0].view(np.int32)


def describe(start, leading, stride):
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32


@pytest.mark.parametrize("transposed", [0, 1])
def test_core_matrices_with_no_swizzle_and_a_negated_operand(transposed):
    """Each 8x8 core matrix is 128 bytes. The leading offset steps along K, and the other along M or N."""
    a, b = (np.random.default_rng(rows).integers(-3, 4, (rows, 16)) for rows in (64, 16))
    order = (0, 2, 3, 1) if transposed else (0, 2, 1, 3)
    data = np.concatenate([*(x.reshape(-1, 8, 2, 8).transpose(order).ravel() for x in (a, b)), np.zeros(768)])
    flags = f"-1, 1, {transposed}, {transposed}"
    results = product(describe(0, 128, 256), describe(2048, 128, 256), flags, data.astype(np.float16))
    thread = np.arange(128)
    np.testing.assert_array_equal(results, -(a @ b.T)[thread // 32 * 16 + thread % 32 // 4, thread % 4 * 2])


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ("", "used before the wait"),
        ("wgmma.wait_group.sync.aligned 1;", "used before the wait"),
        (f"bar.sync 0; {WRITE}", "before warp 0's wait for the asynchronous read"),
        (f"wgmma.wait_group.sync.aligned 0; {WRITE}", "no barrier after warp"),
    ],
)
def test_a_product_holds_its_registers_and_its_operands(after, message):
    with pytest.raises(simulator.RaceError, match=message):
        product(describe(0, 128, 256), describe(2048, 128, 256), "1, 1, 0, 0", WORDS, after)


@pytest.mark.parametrize(("pending", "is_right"), [(0, True), (1, True), (2, False), (48, False)])
def test_direct_loads_to_lds_land_in_order_by_vmcnt(pending, is_right):
    pytest.importorskip("terrazzo_amd")
    copy = "call void @llvm.amdgcn.global.load.lds(ptr addrspace(1) %at, {}, i32 4, i32 0, i32 0)"
    text = f"""
define amdgpu_kernel void @kernel(ptr addrspace(1) %data) {{
  %t = call i32 @llvm.amdgcn.workitem.id.x()
  %at = getelementptr i32, ptr addrspace(1) %data, i32 %t
  %later = getelementptr i32, ptr addrspace(3) null, i32 64
  {copy.format("ptr addrspace(3) null")}
  {copy.format("ptr addrspace(3) %later")}
  call void @llvm.amdgcn.s.waitcnt(i32 {pending & 15 | pending >> 4 << 14 | 0xF70})
  %other = xor i32 %t, 63
  %slot = getelementptr i32, ptr addrspace(3) null, i32 %other
  %value = load i32, ptr addrspace(3) %slot
  store i32 %value, ptr addrspace(1) %at
  ret void
}}"""
    kernel, data = (
        simulator.Kernel(text, simulated_chip(Target("hip", "gfx942", 64)), 1, 512),
        WORDS[:64].copy(),
    )
    if is_right:
        kernel((1,), 0, [data.ctypes.data])
        np.testing.assert_array_equal(data, WORDS[63::-1])
    else:
        with pytest.raises(simulator.RaceError, match="before the wait"):
            kernel((1,), 0, [data.ctypes.data])
