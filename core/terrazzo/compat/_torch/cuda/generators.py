"""CUDA's generators, whose state is a Philox seed and offset, on top of the CPU's Mersenne Twister.

torch draws from the Twister, and kernels read and advance the offset. The offset is a function of the
Twister's state, so whatever seeds or restores the Twister (`manual_seed`, checkpointing) does so for both:

- Just after seeding, the offset is 0.
- Setting an offset seeds the Twister from it, and writes the offset into the Twister's words.
- After torch has drawn, the offset is a hash of the state. Recent states are kept, to be set again.
"""

from __future__ import annotations

import hashlib
import struct
from collections import OrderedDict
from typing import Any

import torch
from torch._C import Generator as _Twister

from terrazzo.compat._torch.cuda.sides import GPU

#: How a Twister's state starts: the seed, the position of the next word, and the first three words.
_HEAD = struct.Struct("=Q8xQQQQ")
_PHILOX = struct.Struct("=QQ")
_KEPT_STATES = 4096

_states: OrderedDict[tuple[int, int], bytes] = OrderedDict()


class Generator(_Twister):
    device = GPU

    def __new__(cls, device: object = GPU) -> Any:
        return super().__new__(cls)

    def __init__(self, device: object = GPU) -> None:
        self._shared: _Twister | None = None

    @classmethod
    def drawing_from(cls, engine: _Twister) -> Generator:
        if isinstance(engine, cls):
            return engine
        generator = cls()
        generator._shared = engine
        return generator

    @property
    def engine(self) -> _Twister:
        return self._shared or self

    def manual_seed(self, seed: int) -> Generator:
        _Twister.manual_seed(self.engine, seed)
        return self

    def seed(self) -> int:
        return _Twister.seed(self.engine)

    def initial_seed(self) -> int:
        return _Twister.initial_seed(self.engine)

    def get_offset(self) -> int:
        state = _as_bytes(_Twister.get_state(self.engine))
        seed, position, first, low, high = _HEAD.unpack_from(state)
        if not position:
            return high << 32 | low if first == _marker(seed) else 0
        offset = 4 * _hash(state)
        _states[seed, offset] = state
        if len(_states) > _KEPT_STATES:
            _states.popitem(last=False)
        return offset

    def set_offset(self, offset: int) -> Generator:
        return self._move_to(self.initial_seed(), offset)

    def get_state(self) -> torch.Tensor:
        return _as_tensor(_PHILOX.pack(self.initial_seed(), self.get_offset()))

    def set_state(self, new_state: torch.Tensor) -> Generator:
        if len(state := _as_bytes(new_state)) == _PHILOX.size:
            return self._move_to(*_PHILOX.unpack(state))
        _Twister.set_state(self.engine, new_state)
        return self

    def clone_state(self) -> Generator:
        return Generator().set_state(_Twister.get_state(self.engine))

    def __reduce__(self) -> Any:
        return Generator, (), _Twister.get_state(self.engine)

    __setstate__ = set_state

    def _move_to(self, seed: int, offset: int) -> Generator:
        if offset % 4 or offset < 0:
            raise RuntimeError(f"a generator's offset must be a multiple of 4, and not negative: {offset}")
        if not offset:
            return self.manual_seed(seed)
        if not (state := _states.get((seed, offset))):
            rest = _as_bytes(_Twister().manual_seed(_hash(_PHILOX.pack(seed, offset))).get_state())
            words = struct.pack("=QQQ", _marker(seed), offset & 0xFFFF_FFFF, offset >> 32)
            state = struct.pack("=Q", seed) + rest[8:24] + words + rest[_HEAD.size :]
        return self.set_state(_as_tensor(state))


def _marker(seed: int) -> int:
    """In the first word, where seeding puts the seed itself, this says that the next two hold an offset."""
    return ~seed & 0xFFFF_FFFF


def _hash(data: bytes) -> int:
    """48 bits, which leave an offset room to grow."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest(), "little")


def _as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
