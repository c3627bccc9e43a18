"""A program that was written for a GPU."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from torch.utils.checkpoint import checkpoint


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


def test_a_scalar_on_the_gpu_may_stand_for_a_number_on_the_host():
    host, scalar = torch.ones(3), torch.tensor(2, device="cuda")
    assert host.add(host, alpha=scalar).is_cpu and host[scalar].is_cpu and torch.zeros(scalar).is_cpu
    assert (host[0] * scalar).is_cuda and scalar.expand_as(host).is_cuda and torch.as_tensor(scalar).is_cuda


def test_the_default_device():
    with torch.device("cuda"):
        increment(torch.ones(2))
    torch.set_default_device("cuda")
    try:
        increment(torch.ones(2))
    finally:
        torch.set_default_device(None)
    with torch.device("cpu"):
        assert not torch.ones(2).is_cuda
    assert not torch.ones(2).is_cuda


@pytest.mark.parametrize("host", ["cpu", torch.device("cpu")])
def test_a_module_on_the_host(host):
    for model in (nn.Linear(2, 2, device=host), nn.Linear(2, 2, device="cuda").to(host)):
        assert model(torch.ones(2)).is_cpu and model.cuda().weight.is_cuda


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


def test_element_types_that_only_cudas_operators_take():
    counts = torch.histc(torch.tensor([0, 2, 2], dtype=torch.int32, device="cuda"), bins=3, min=0, max=2)
    assert counts.tolist() == [1, 0, 2] and counts.dtype == torch.int32
    x = torch.ones(1, 257, dtype=torch.bfloat16, device="cuda")
    assert torch.mm(x, x.T, out_dtype=torch.float32).item() == 257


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


def take_offset(generator, count=4):
    """As a library's random kernel does."""
    state = generator.get_state()
    seed, offset = state.view(torch.int64).tolist()
    state.view(torch.int64)[1] += count
    generator.set_state(state)
    return seed, offset


@pytest.mark.parametrize("make", [lambda: torch.Generator("cuda"), lambda: torch.cuda.default_generators[0]])
def test_a_generators_state_is_a_seed_and_an_offset(make):
    generator = make().manual_seed(5)
    assert isinstance(generator, torch.Generator) and generator.device.type == "cuda"
    assert [take_offset(generator, 2**33) for _ in range(3)] == [(5, 0), (5, 2**33), (5, 2**34)]
    for _ in range(2):
        state, twin = generator.get_state(), pickle.loads(pickle.dumps(generator))
        drawn = torch.rand(3, device="cuda", generator=generator)
        assert not torch.equal(state, generator.get_state()) and generator.initial_seed() == 5
        for same in (twin, generator.set_state(state.clone())):
            assert torch.equal(drawn, torch.rand(3, device="cuda", generator=same))


def test_seeding_and_checkpointing_restore_the_offset():
    def function(x):
        offsets.append(take_offset(torch.cuda.default_generators[0]))
        return x.sin()

    offsets, x = [], torch.ones(1, device="cuda", requires_grad=True)
    torch.manual_seed(3)
    function(x)
    checkpoint(function, x, use_reentrant=False).backward()
    function(x)
    torch.manual_seed(3)
    function(x)
    assert offsets == [(3, 0), (3, 4), (3, 4), (3, 8), (3, 0)]


@pytest.mark.parametrize("kinds", [torch, torch.cuda])
def test_the_current_stream(kinds):
    first, side, event = torch.cuda.current_stream(), kinds.Stream(), kinds.Event(enable_timing=True)
    assert isinstance(side, kinds.Stream) and isinstance(event, kinds.Event)
    with torch.accelerator.device_index(0), torch.cuda.stream(side):
        assert torch.accelerator.current_stream() == side != first
        event.record(side)
    assert torch.cuda.current_stream() == first == torch.cuda.default_stream()
    assert event.elapsed_time(event) == 0 and torch.Stream("cpu").device.type == "cpu"


def test_what_libraries_ask_as_they_are_imported():
    from torch._inductor.runtime.hints import DeviceProperties
    from triton.backends import backends

    assert [name for name, backend in backends.items() if backend.driver.is_active()] == ["nvidia"]
    assert backends["nvidia"].driver().get_current_target().backend == "cuda"
    assert torch.get_device_module() is torch.cuda and int(torch.version.cuda.split(".")[0]) >= 11
    assert DeviceProperties.create(torch.device("cuda", 0)).cc == 80
    assert torch.cuda.device("cuda").idx == torch._C._cuda_getCurrentRawStream(0) == 0
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.bfloat16
    assert not torch.is_autocast_enabled("cuda")


def test_torchscript_still_knows_the_functions_that_are_redirected():
    def function() -> bool:
        return torch.is_autocast_enabled()

    assert torch.jit.script(function)() is False


def test_what_needs_another_device_is_refused():
    with pytest.raises(RuntimeError, match="shows one GPU"):
        torch.cuda.set_device("cuda:1")
    for function in (torch.cuda.utilization, torch.cuda.MemPool, torch.cuda.memory._snapshot):
        with pytest.raises(triton.TritonError, match="needs a real CUDA device"):
            function()


def test_occupancy_can_be_worked_out_as_on_a_gpu():
    driver = triton.runtime.driver.active
    device = driver.get_active_torch_device()
    assert driver.get_current_target().backend == device.type == "cuda" and torch.cuda.is_available()
    facts = driver.utils.get_device_properties(device.index)
    kernel = increment_kernel.warmup(torch.empty(1, device=device), 100, 64, num_warps=8, grid=(1,))
    assert facts["max_num_regs"] // (kernel.n_regs * facts["warpSize"] * 8) > 0
    assert facts["max_shared_mem"] // kernel.metadata.shared > 0
    assert torch.cuda.get_device_properties(device).multi_processor_count == facts["multiprocessor_count"] > 0


class Handle:
    def __init__(self, tensor):
        self.data_ptr, self.dtype, self.device = tensor.data_ptr, tensor.dtype, tensor.device


@pytest.mark.parametrize("how", ["compiled", "interpreted", "tuned"])
def test_a_wrapper_that_repeats_its_tensors_device_is_launched_on(how, monkeypatch):
    @triton.jit
    def copy_kernel(x, y, BLOCK: tl.constexpr = 4):
        tl.store(y + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)))

    if how == "tuned":
        copy_kernel = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], ["x"])(copy_kernel)
    monkeypatch.setenv("TERRAZZO_INTERPRET", str(int(how == "interpreted")))
    x, y = torch.ones(4, device="cuda"), torch.zeros(2, 4, device="cuda")
    copy_kernel[(1,)](Handle(x), y[0])
    copy_kernel[(1,)](Handle(x), Handle(y[1]))
    assert y.tolist() == [[1] * 4] * 2 and y.is_cuda


def test_devices_streams_and_events_break_no_graph():
    outer = torch.cuda.Stream()

    def function(x):
        assert torch.version.cuda and not x.is_cpu and not torch.is_autocast_enabled()
        assert not torch.get_device_module().is_current_stream_capturing() and x.get_device() == 0
        with torch.cuda.device(x.device.index), torch.cuda.device(x.device):
            inner, event = torch.cuda.Stream(), torch.cuda.Event()
            inner.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(inner), torch.cuda.stream(outer):
                event.record()
                y = x + torch.cuda.get_device_capability()[0]
            event.wait()
        return y

    x = torch.zeros(1, device="cuda")
    assert torch.compile(function, fullgraph=True, backend="aot_eager")(x) == function(x) == 8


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


def test_a_graph_that_the_program_traces_is_on_the_gpu():
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.arange(3.0, device="cuda")
    graph = make_fx(lambda x: x + torch.full((3,), 2.0, device=x.device), tracing_mode="fake")(x)
    (full,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.full.default)
    assert full.kwargs["device"] == full.meta["val"].device == x.device
    assert graph(x).tolist() == [2, 3, 4]


def test_code_that_the_program_loads_through_inductor_sees_the_gpu():
    from torch._inductor.codecache import PyCodeCache

    module = PyCodeCache.load("def device_of(x):\n    return x.device.type\n")
    assert [module.device_of(torch.ones(1, device=name)) for name in ("cuda", "cpu")] == ["cuda", "cpu"]


def test_a_benchmark_does_not_flush_the_hosts_caches():
    driver = triton.runtime.driver.active
    driver.clear_cache(cache := driver.get_empty_cache_for_benchmark())
    assert cache.nbytes < 1 << 15 and not cache.any()


def test_other_modes_and_subclasses_are_shown_queries_as_torchs_own_functions():
    shown = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            shown.append(func)
            return func(*args, **(kwargs or {}))

    class Padded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return 99 if func is torch.Tensor.numel else super().__torch_function__(func, types, args, kwargs)

    x = torch.ones(2, 3, device="cuda")
    with Watcher():
        assert (x.shape, x.stride(dim=0)) == ((2, 3), 3)
    assert shown == [torch._C.TensorBase.shape.__get__, torch._C.TensorBase.stride]
    assert (x.numel(), x.as_subclass(Padded).numel()) == (6, 99)
    assert x.contiguous() is x and x.T.contiguous().stride() == (2, 1)
    assert torch.nn.LazyLinear(4, device="cuda")(x).shape == (2, 4)
    with pytest.raises(AttributeError):
        x.dtype = torch.int8
