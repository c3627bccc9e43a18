"""`torch.cuda` and its like describe one GPU."""

from __future__ import annotations

import contextlib
import sys
import uuid
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.cuda.nccl

from terrazzo.compat._torch.cuda import autocast, streams, tracing
from terrazzo.compat._torch.cuda.callers import (
    called_by_program,
    constant_when_traced,
    for_the_program,
    stand_in,
)
from terrazzo.compat._torch.cuda.driver import shown_driver, shown_target
from terrazzo.compat._torch.cuda.generators import Generator
from terrazzo.compat._torch.cuda.hooks import redirect_calls
from terrazzo.compat._torch.cuda.operators import redirect_operators
from terrazzo.compat._torch.cuda.sides import CPU, names_cuda, restore_storage
from terrazzo.compat._torch.cuda.versions import disguise_versions
from terrazzo.host.systems import system

_NAME = "CPU (terrazzo --cuda-as-cpu)"
_fork_rng, _get_device_module = torch.random.fork_rng, torch.get_device_module

Answers = dict[str, Any]


def redirect(_: ModuleType) -> None:
    redirect_calls()
    redirect_operators()
    autocast.redirect_autocast()
    tracing.disguise_fake_tensors()
    tracing.disguise_nodes()
    for module, answers in ANSWERS.items():
        for name, answer in answers.items():
            if truth := getattr(module, name, None):  # releases of torch differ
                _replace(module, name, for_the_program(answer, truth))
    for name in autocast.ANSWERS:  # TorchScript knows its builtins by their identity
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    for module, answers in FOR_ALL.items():
        for name, answer in answers.items():
            _replace(module, name, answer)
    disguise_versions()
    torch.serialization.register_package(0, lambda _: None, restore_storage)


def _replace(module: ModuleType, name: str, value: object) -> None:
    """Programs also use `torch.cuda.empty_cache`, for one, as `torch.cuda.memory.empty_cache`."""
    home = getattr(getattr(module, name, None), "__module__", None) or ""
    if home.startswith(("torch.cuda.", "torch.accelerator.")) and hasattr(sys.modules.get(home), name):
        setattr(sys.modules[home], name, value)
    setattr(module, name, value)


def _constant(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _each(names: str, answer: object) -> Answers:
    return dict.fromkeys(names.split(), answer)


def _refused(names: str, why: str) -> Answers:
    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            from terrazzo.errors import TargetError

            raise TargetError(f"{name}: {why}")

        return refuse

    return {name: refusal(name) for name in names.split()}


def _refused_classes(names: str, why: str) -> Answers:
    """They stay classes, for annotations and `isinstance`."""
    return {name: type(name, (), {"__init__": refuse}) for name, refuse in _refused(names, why).items()}


def _no_context(*args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def _select(device: Any = None) -> int:
    """Check that `device` is the one GPU, and return its index. A negative index selects nothing."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index > 0:
        raise RuntimeError(f"invalid device ordinal {index}: --cuda-as-cpu shows one GPU, cuda:0")
    return -1 if index is not None and index < 0 else 0


def _set_device(device: Any) -> None:
    _select(device)


def _memory(device: object = None) -> tuple[int, int]:
    """The host's free and total bytes."""
    total = system.total_memory()
    return int(min(system.free_memory(), total)), total


@constant_when_traced
def _capability() -> tuple[int, int]:
    """ROCm's builds of torch take it from the chip's name: (9, 4) for gfx942, and (11, 0) for gfx1100."""
    arch = shown_target().arch
    return divmod(arch if isinstance(arch, int) else int(arch[3:-1]), 10)


@constant_when_traced
def _arch_name() -> str:
    arch = shown_target().arch
    return f"sm_{arch}" if isinstance(arch, int) else arch


@constant_when_traced
def _properties() -> SimpleNamespace:
    facts, target = shown_driver().utils.get_device_properties(0), shown_target()
    major, minor = _capability()
    return SimpleNamespace(
        name=_NAME,
        major=major,
        minor=minor,
        total_memory=_memory()[1],
        multi_processor_count=facts["multiprocessor_count"],
        shared_memory_per_block=facts["max_shared_mem"],
        shared_memory_per_block_optin=facts["max_shared_mem"],
        shared_memory_per_multiprocessor=facts["max_shared_mem"],
        regs_per_multiprocessor=facts["max_num_regs"],
        warp_size=target.warp_size,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        L2_cache_size=1 << 20,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=target.arch if target.backend == "hip" else "",
        uuid=uuid.UUID(int=0),
    )


def _wants_gpu(device: object = None, *args: Any, **kwargs: Any) -> bool:
    """With no device, a stream or an event is the accelerator's."""
    return called_by_program(depth=2) if device is None else names_cuda(device)


_NO_GRAPHS = "CUDA graphs cannot be captured under --cuda-as-cpu; call the function each time"
_NO_DEVICE = "this needs a real CUDA device, and under --cuda-as-cpu everything runs on the CPU"
_NOTHING = _constant(None)
_TENSOR_TYPES = ("Half", "BFloat16", "Float", "Double", "Bool", "Byte", "Char", "Short", "Int", "Long")

_SHARED = {
    "is_available": _constant(True),
    "device_count": _constant(1),
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    **_each("synchronize empty_cache empty_host_cache", _NOTHING),
    **_each("reset_peak_memory_stats reset_accumulated_memory_stats", _NOTHING),
    # CUDA's allocator is never used, so it holds nothing.
    **_each("memory_allocated max_memory_allocated memory_reserved max_memory_reserved", _constant(0)),
    **_each("memory_stats host_memory_stats memory_stats_as_nested_dict", lambda device=None: {}),
}
_ACCELERATOR = {
    **_SHARED,
    "current_accelerator": _constant(torch.device("cuda")),
    **_each("current_device_index current_device_idx", _constant(0)),
    **_each("set_device_index set_device_idx", _set_device),
    "get_memory_info": _memory,
}
_CUDA = {
    **_SHARED,
    **_each("is_initialized is_bf16_supported is_tf32_supported _is_compiled", _constant(True)),
    **_each("is_current_stream_capturing can_device_access_peer", _constant(False)),
    **_each("init _lazy_init ipc_collect set_per_process_memory_fraction set_sync_debug_mode", _NOTHING),
    **_each("reset_max_memory_allocated reset_max_memory_cached", _NOTHING),
    **_each("reset_peak_host_memory_stats reset_accumulated_host_memory_stats", _NOTHING),
    **_each("current_device get_sync_debug_mode", _constant(0)),
    "set_device": _set_device,
    "_lazy_call": lambda callable, **kwargs: callable(),
    "get_arch_list": lambda: [_arch_name()],
    "get_device_name": _constant(_NAME),
    "default_stream": _constant(streams.DEFAULT),
    "stream": lambda stream: streams.StreamContext(stream),
    "mem_get_info": _memory,
    "get_per_process_memory_fraction": _constant(1.0),
    "get_allocator_backend": _constant("native"),
    "memory_snapshot": lambda *args, **kwargs: [],
    "memory_summary": _constant(f"{_NAME} keeps no statistics of memory"),
    "initial_seed": lambda: torch.initial_seed(),
    **_each("seed seed_all", lambda: torch.default_generator.seed()),
    **_each("manual_seed manual_seed_all", lambda seed: torch.default_generator.manual_seed(seed)),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state": lambda new_state, device=None: torch.cuda.default_generators[0].set_state(new_state),
    "set_rng_state_all": lambda new_states: torch.cuda.default_generators[0].set_state(*new_states),
    **_refused("make_graphed_callables graph_pool_handle", _NO_GRAPHS),
    **_refused("cudart current_blas_handle current_solver_handle _sleep", _NO_DEVICE),
    **_refused("use_mem_pool caching_allocator_alloc", _NO_DEVICE),
    **_refused("utilization memory_usage device_memory_used temperature power_draw clock_rate", _NO_DEVICE),
}

#: What the program gets for these functions. torch itself must go on finding no GPU.
ANSWERS: dict[ModuleType, Answers] = {
    torch: {
        **autocast.ANSWERS,
        "get_device_module": lambda device="cuda": (
            torch.cuda if names_cuda(device or 0) else _get_device_module(device)
        ),
    },
    torch.cuda: _CUDA,
    torch.cuda.memory: _refused("_record_memory_history _snapshot _dump_snapshot", _NO_DEVICE),
    torch.cuda.nvtx: {
        **_each("range_push range_pop range_start range_end mark", _NOTHING),
        "range": _no_context,
    },
    torch.cuda.nccl: _refused("version unique_id", _NO_DEVICE),
    torch.cuda.profiler: _each("start stop", _NOTHING),
    torch.accelerator: _ACCELERATOR,
    torch.backends.cuda: {"is_built": _constant(True)},
    torch.random: {"fork_rng": lambda devices=None, *args, **kwargs: _fork_rng([], *args, **kwargs)},
}

#: torch uses these only when it is handed a CUDA device, which can only have come from the program.
FOR_ALL: dict[ModuleType, Answers] = {
    torch: {
        "Generator": stand_in(torch.Generator, Generator, lambda device=CPU: names_cuda(device)),
        "Stream": stand_in(torch.Stream, streams.Stream, _wants_gpu),
        "Event": stand_in(torch.Event, streams.DeviceEvent, _wants_gpu),
    },
    torch.cuda: {
        "get_device_properties": lambda device=None: _properties(),
        "get_device_capability": lambda device=None: _capability(),
        # Dynamo keeps a rule for each of these two functions, so they must be distinct.
        "_exchange_device": lambda device: _select(device),
        "_maybe_exchange_device": lambda device: _select(device),
        "default_generators": (Generator.drawing_from(torch.default_generator),),
        "Stream": streams.Stream,
        "StreamContext": streams.StreamContext,
        "Event": streams.Event,
        **_refused_classes("CUDAGraph graph", _NO_GRAPHS),
        **_refused_classes("ExternalStream MemPool", _NO_DEVICE),
        **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES},
    },
    torch._utils: {"_get_current_device_index": _constant(0)},
    torch._C: {
        **_each("_cuda_getCurrentRawStream _cuda_getDevice", _constant(0)),
        "_cuda_clearCublasWorkspaces": _NOTHING,
        "_accelerator_exchangeDevice": lambda device: _select(device),
        "_accelerator_maybeExchangeDevice": lambda device: _select(device),
    },
}
