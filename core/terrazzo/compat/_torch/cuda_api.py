"""`--cuda-as-cpu`: `torch.cuda` and its like describe one GPU, whose work is always finished."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from terrazzo.compat._torch.cuda_driver import CAPABILITY, called_by_program
from terrazzo.compat._torch.cuda_tensors import CPU, GPU, names_cuda, redirect_tensors, restore_storage

_NAME = "CPU (terrazzo --cuda-as-cpu)"
_fork_rng = torch.random.fork_rng


def redirect(_: ModuleType) -> None:
    redirect_tensors()
    for module, answers in _ANSWERS.items():
        for name, answer in answers.items():
            setattr(module, name, _for_the_program(answer, getattr(module, name)))
    for name, ours in {
        "Event": Event,
        "Stream": Stream,
        "CUDAGraph": _no_graphs,
    }.items():
        _substitute(ours, getattr(torch.cuda, name))
    torch.Generator = _Generator
    torch.cuda.default_generators = (torch.default_generator,)
    torch.cuda._exchange_device = _exchange_device
    torch.cuda._maybe_exchange_device = lambda device: _exchange_device(device)
    torch.cuda.get_device_properties = _properties
    torch.cuda.get_device_capability = _CUDA["get_device_capability"]
    torch._C._cuda_getCurrentRawStream = _constant(0)
    torch._C._cuda_getDevice = _constant(0)
    for name in ["Half", "BFloat16", "Float", "Double", "Bool", "Byte", "Char", "Short", "Int", "Long"]:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    _redirect_mixed_precision()
    torch.serialization.register_package(0, lambda _: None, restore_storage)


def adapt_rules(trace_rules: ModuleType) -> None:
    """Have `torch.compile` trace our answers as it would any Python, with no rule of its own for them."""
    # `assume_constant_result` would do this, but Dynamo's import is still under way.
    vars(_properties)["_dynamo_marked_constant"] = True
    for rules in trace_rules.torch_name_rule_map:
        for module, answers in _ANSWERS.items():
            for name in answers:
                rules.pop(f"{module.__name__}.{name}", None)


def _for_the_program(answer: Callable[..., Any], truth: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(truth)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (answer if called_by_program() else truth)(*args, **kwargs)

    either._torchdynamo_inline = answer  # type: ignore[attr-defined]
    return either


def _substitute(ours: Callable[..., Any], theirs: Any) -> None:
    """Have the program's calls of a class of torch's go to `ours`."""
    new = theirs.__new__

    def either(cls: type, *args: Any, **kwargs: Any) -> Any:
        if called_by_program():
            return ours(*args, **kwargs)
        return new(cls) if new is object.__new__ else new(cls, *args, **kwargs)

    theirs.__new__ = staticmethod(either)


def _constant(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _exchange_device(device: int) -> int:
    return -1 if device < 0 else 0


def _no_context(*args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time: float | None = None

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("both events must be recorded before the time between them is asked for")
        return (end_event._time - self._time) * 1e3

    query = _constant(True)
    synchronize = wait = _constant(None)


class Stream(contextlib.nullcontext["Stream"]):
    cuda_stream = 0
    device = GPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    query = _constant(True)
    synchronize = wait_event = wait_stream = _constant(None)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: object = CPU) -> Any:
        return torch._C.Generator(CPU if names_cuda(device) else device)


def _memory(pages: str) -> int:
    return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE")


def _properties(device: object = None) -> SimpleNamespace:
    from terrazzo.compat._driver import Utils
    from terrazzo.runtime.driver import driver

    facts = Utils(driver.active).get_device_properties(0)
    return SimpleNamespace(
        name=_NAME,
        major=CAPABILITY // 10,
        minor=CAPABILITY % 10,
        total_memory=_memory("SC_PHYS_PAGES"),
        multi_processor_count=facts["multiprocessor_count"],
        shared_memory_per_block=facts["max_shared_mem"],
        shared_memory_per_block_optin=facts["max_shared_mem"],
        shared_memory_per_multiprocessor=facts["max_shared_mem"],
        regs_per_multiprocessor=facts["max_num_regs"],
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        L2_cache_size=1 << 20,
        gcnArchName="",
        uuid=uuid.UUID(int=0),
    )


def _no_graphs(*args: Any, **kwargs: Any) -> None:
    from terrazzo.errors import TargetError

    raise TargetError("CUDA graphs cannot be captured under --cuda-as-cpu; call the function each time")


def _each(names: str, answer: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), answer)


_SHARED = {
    "is_available": _constant(True),
    "device_count": _constant(1),
    "current_stream": _constant(Stream()),
    **_each("synchronize set_stream empty_cache reset_peak_memory_stats", _constant(None)),
    **_each("memory_allocated max_memory_allocated memory_reserved max_memory_reserved", _constant(0)),
}
_ACCELERATOR = {
    **_SHARED,
    "current_accelerator": _constant(torch.device("cuda")),
    "current_device_index": _constant(0),
    "set_device_index": _constant(None),
}
_CUDA = {
    **_SHARED,
    **_each("is_initialized is_bf16_supported", _constant(True)),
    **_each("init set_device ipc_collect set_per_process_memory_fraction", _constant(None)),
    **_each("reset_max_memory_allocated reset_max_memory_cached", _constant(None)),
    "reset_accumulated_memory_stats": _constant(None),
    "memory_summary": _constant(f"{_NAME} keeps no statistics of memory"),
    "memory_snapshot": lambda *args, **kwargs: [],
    "initial_seed": lambda: torch.initial_seed(),
    **_each("manual_seed manual_seed_all", lambda seed: torch.default_generator.manual_seed(seed)),
    **_each("make_graphed_callables graph_pool_handle", _no_graphs),
    "current_device": _constant(0),
    "default_stream": _SHARED["current_stream"],
    "stream": _no_context,
    "is_current_stream_capturing": _constant(False),
    "get_device_name": _constant(_NAME),
    "get_device_capability": _constant(divmod(CAPABILITY, 10)),
    "get_device_properties": _properties,
    "mem_get_info": lambda device=None: (_memory("SC_AVPHYS_PAGES"), _memory("SC_PHYS_PAGES")),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
}
_ANSWERS: dict[ModuleType, dict[str, Any]] = {
    torch.cuda: _CUDA,
    torch.cuda.nvtx: {**_each("range_push range_pop mark", _constant(None)), "range": _no_context},
    torch.accelerator: _ACCELERATOR,
    torch.random: {"fork_rng": lambda devices=None, *args, **kwargs: _fork_rng([], *args, **kwargs)},
}


def _redirect_mixed_precision() -> None:
    start_autocast, start_scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    @functools.wraps(start_autocast)
    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    @functools.wraps(start_scaler)
    def scaler(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        start_scaler(self, "cpu" if device == "cuda" else device, *args, **kwargs)

    torch.autocast.__init__, torch.amp.GradScaler.__init__ = autocast, scaler
    for name in ("custom_fwd", "custom_bwd"):
        setattr(torch.amp, name, functools.partial(_for_the_cpu, getattr(torch.amp, name)))


def _for_the_cpu(decorator: Callable[..., Any], *args: Any, device_type: str, **kwargs: Any) -> Any:
    return decorator(*args, device_type="cpu" if device_type == "cuda" else device_type, **kwargs)
