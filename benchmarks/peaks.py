"""What the machine can do at best, by small loops in LLVM IR that owe nothing to the compiler."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from terrazzo.codegen.llvm import host, machine
from terrazzo_cpu.chips import host_chip

CHIP = host_chip()
LANES = CHIP.vector_bytes // 4
VECTOR = f"<{LANES} x float>"
#: Enough independent sums to hide an FMA's latency, and enough streams to keep the memory busy.
SUMS, STREAMS = 12, 4


def native(body, chains):
    """A loop of %i up to %n, run %repeats times, in which `body(k)` turns %x<k> into %y<k>."""
    starts = "\n".join(
        f"%x{k} = phi {VECTOR} [splat (float {k}.0), %again], [%y{k}, %loop]" for k in range(chains)
    )
    ends = "\n".join(f"store volatile {VECTOR} %y{k}, ptr %sink" for k in range(chains))
    text = f"""
    define void @peak(ptr %from, ptr %to, i64 %n, i64 %repeats) "min-legal-vector-width"="{32 * LANES}" {{
    entry:
      %sink = alloca {VECTOR}
      br label %again
    again:
      %done = phi i64 [0, %entry], [%more, %end]
      br label %loop
    loop:
      %i = phi i64 [0, %again], [%next, %loop]
      {starts}
      {"".join(body(k) for k in range(chains))}
      %next = add i64 %i, 1
      %within = icmp ult i64 %next, %n
      br i1 %within, label %loop, label %end
    end:
      {ends}
      %more = add i64 %done, 1
      %repeat = icmp ult i64 %more, %repeats
      br i1 %repeat, label %again, label %exit
    exit:
      ret void
    }}"""
    library = host.load(machine.object_code(text, CHIP.for_llvm), ["peak"], permanent=True)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)(library["peak"])


def multiply(k):
    half, one = (f"{VECTOR} splat (float {number})" for number in (0.5, 1.0))
    return f"%y{k} = call {VECTOR} @llvm.fmuladd({VECTOR} %x{k}, {half}, {one})\n"


def read(k):
    return f"""
      %first{k} = mul i64 %n, {k}
      %at{k} = add i64 %first{k}, %i
      %source{k} = getelementptr {VECTOR}, ptr %from, i64 %at{k}
      %value{k} = load volatile {VECTOR}, ptr %source{k}
      %y{k} = fadd {VECTOR} %x{k}, %value{k}
    """


def copy(k):
    return f"""{read(k)}
      %target{k} = getelementptr {VECTOR}, ptr %to, i64 %at{k}
      store volatile {VECTOR} %value{k}, ptr %target{k}
    """


def least_seconds(calls):
    """For all of the calls at once, each on a thread."""
    times = []
    with ThreadPoolExecutor(len(calls)) as pool:
        for _ in range(7):
            start = time.perf_counter()
            list(pool.map(lambda call: call(), calls))
            times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def flops(threads):
    """Of fp32 fused multiply-adds, per second."""
    loop, trips = native(multiply, SUMS), 20_000_000
    return 2 * LANES * SUMS * trips * threads / least_seconds([lambda: loop(0, 0, trips, 1)] * threads)


@functools.cache
def bandwidth(size, writes, threads):
    """Bytes per second over a working set of `size` bytes, of which half is written or none."""
    import torch

    repeats, rates = max((1 << 29) // size, 1), []
    buffers = torch.ones(threads, 1 + writes, size // (threads * (1 + writes)) // 1024 * 256 + 272)
    for streams in (1, STREAMS):
        loop, trips = native(copy if writes else read, streams), buffers.shape[2] // (LANES * streams)
        calls = [
            functools.partial(loop, own[0].data_ptr(), own[-1].data_ptr(), trips, repeats) for own in buffers
        ]
        rates.append(buffers.nbytes * repeats / least_seconds(calls))
    if writes:  # the C library may know a better way to copy

        def with_memcpy(source, target):
            for _ in range(repeats):
                np.copyto(target, source)

        calls = [functools.partial(with_memcpy, *own.numpy()) for own in buffers]
        rates.append(buffers.nbytes * repeats / least_seconds(calls))
    return max(rates)
