"""A program that was written for a GPU."""

import copy
import io
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def increment_kernel(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


def increment(x):
    assert x.is_cuda and x.device == torch.device("cuda:0")
    increment_kernel[(triton.cdiv(x.numel(), 64),)](x, x.numel(), 64)
    torch.cuda.synchronize()
    return x


MOVES = [
    lambda x: x.cuda(),
    lambda x: x.cuda(0, non_blocking=True),
    lambda x: x.to("cuda"),
    lambda x: x.to(device=torch.device("cuda:0"), dtype=torch.float32),
    lambda x: x.to(torch.empty(0, device=0)),
    lambda x: torch.as_tensor(x, device="cuda"),
]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("make", [torch.zeros, lambda n: torch.from_numpy(np.zeros(n, np.float32))])
def test_a_move_copies_unless_the_tensor_is_there_already(make, move):
    host = make(3)
    device = move(host)
    before = device.cpu(), device.to("cpu")
    increment(move(device))
    assert [tensor.tolist() for tensor in (host, *before, device)] == [[0] * 3] * 3 + [[1] * 3]
    assert host.cpu() is host and not (host + 1).is_cuda and not before[0].is_cuda


def test_the_default_device():
    with torch.device("cuda"):
        increment(torch.ones(2))
    torch.set_default_device("cuda")
    try:
        increment(torch.ones(2))
    finally:
        torch.set_default_device(None)
    assert not torch.ones(2).is_cuda


def test_a_backward_pass_an_operator_a_thread_and_a_child_are_redirected():
    def ones():
        return increment(torch.zeros(3, device="cuda"))

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: ones())

    x = torch.ones(3, requires_grad=True)
    Function.apply(x.cuda()).sum().backward()
    library = torch.library.Library("redirected", "DEF")
    library.define("ones(Tensor x) -> Tensor")
    library.impl("ones", lambda x: ones(), "CompositeImplicitAutograd")
    with ThreadPoolExecutor(1) as pool:
        results = x.grad, torch.ops.redirected.ones(x), pool.submit(ones).result()
    assert [result.tolist() for result in results] == [[1, 1, 1]] * 3
    subprocess.run([sys.executable, "-c", "import torch; assert torch.ones(1).cuda().is_cuda"], check=True)


def test_a_model_trains_in_mixed_precision_and_is_saved():
    model, scaler = nn.Linear(4, 1).to("cuda"), torch.amp.GradScaler("cuda", init_scale=4)
    start, x = copy.deepcopy(model), torch.ones(1, 4).pin_memory().cuda()
    with torch.autocast("cuda"):
        y = model(x)
    scaler.scale(y.float().sum()).backward()
    assert y.dtype == torch.float16 and model.weight.grad.tolist() == [[4] * 4]
    torch.save(start.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cuda")["weight"]
    assert loaded.is_cuda and start.weight.is_cuda and torch.equal(loaded, model.weight)


def test_sums_of_16_bit_floats_are_as_exact_as_a_gpus():
    x, bias = (
        torch.randn(4000, 8, device="cuda").half(),
        torch.zeros(8, device="cuda").half().requires_grad_(),
    )
    F.layer_norm(x, (8,), torch.ones_like(bias), bias).sum().backward()
    assert bias.grad.tolist() == [4000] * 8


def test_streams_events_and_generators():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        drawn = torch.randn(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        end.record()
    torch.cuda.manual_seed_all(1)
    assert start.elapsed_time(end) > 0 and torch.equal(drawn, torch.randn(3, device="cuda"))
    with pytest.raises(triton.TritonError, match="CUDA graphs cannot be captured"):
        torch.cuda.CUDAGraph()


def test_forking_the_gpus_generator():
    torch.cuda.manual_seed(7)
    with torch.random.fork_rng(devices=[0]), torch.cuda.Stream() as stream:
        drawn = torch.randn(3, device="cuda")
        stream.synchronize()
    assert torch.equal(drawn, torch.randn(3, device="cuda")) and torch.cuda.initial_seed() == 7


def test_occupancy_can_be_worked_out_as_on_a_gpu():
    driver = triton.runtime.driver.active
    device = driver.get_active_torch_device()
    assert driver.get_current_target().backend == device.type == "cuda" and torch.cuda.is_available()
    facts = driver.utils.get_device_properties(device.index)
    kernel = increment_kernel.warmup(torch.empty(1, device=device), 100, 64, num_warps=8, grid=(1,))
    assert facts["max_num_regs"] // (kernel.n_regs * facts["warpSize"] * 8) > 0
    assert facts["max_shared_mem"] // kernel.metadata.shared > 0
    assert torch.cuda.get_device_properties(device).multi_processor_count == facts["multiprocessor_count"] > 0


def test_a_wrapper_that_repeats_its_tensors_device_is_launched_on():
    x = torch.zeros(4, device="cuda")
    increment_kernel[(1,)](types.SimpleNamespace(data_ptr=x.data_ptr, dtype=x.dtype, device=x.device), 4, 4)
    assert x.tolist() == [1] * 4


def test_asking_about_the_device_breaks_no_graph():
    def function(x):
        return x + torch.cuda.get_device_properties(x.device).multi_processor_count

    x = torch.zeros(1, device="cuda")
    assert torch.compile(function, fullgraph=True, backend="eager")(x) == function(x)


@pytest.mark.thorough
def test_torch_compile():
    def function(x):
        assert torch.cuda.is_available()
        return increment(torch.zeros(x.shape, device="cuda") + torch.ones(1, device=x.device)) + x

    compiled = torch.compile(function, fullgraph=True, options={"cpu_backend": "triton"})
    assert compiled(torch.ones(2).cuda()).tolist() == [3, 3]
