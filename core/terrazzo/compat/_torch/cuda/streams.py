"""Streams and events. Work is finished when its call returns, so there is never anything to wait for."""

from __future__ import annotations

import threading
import time
from typing import Any

from terrazzo.compat._torch.cuda.sides import GPU


class Event:
    device = GPU

    def __init__(self, enable_timing: Any = False, *args: Any, **kwargs: Any) -> None:
        self.enable_timing = bool(enable_timing)
        self._time: float | None = None

    def record(self, stream: object = None) -> None:
        if self.enable_timing:
            self._time = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("both events must be made with enable_timing=True, and recorded, to be timed")
        return (end_event._time - self._time) * 1e3

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class DeviceEvent(Event):
    """`torch.Event`, which takes a device first."""

    def __init__(self, device: object = None, *, enable_timing: bool = False, **kwargs: Any) -> None:
        super().__init__(enable_timing)


class Stream:
    #: The handle for launches, which all go to the CPU's one queue.
    cuda_stream = native_handle = 0
    device, device_index = GPU, 0

    def __init__(self, device: object = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self._contexts: list[StreamContext] = []

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    @property
    def stream_id(self) -> int:
        return 0 if self is DEFAULT else id(self)

    def __enter__(self) -> Stream:
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._contexts.pop().__exit__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def synchronize(self) -> None:
        pass


DEFAULT = Stream()


class _Current(threading.local):
    def __init__(self) -> None:
        self.stream = DEFAULT


_current = _Current()


def current_stream(device: object = None) -> Stream:
    return _current.stream


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _current.stream = stream


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._outer = current_stream()
        set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        set_stream(self._outer)
