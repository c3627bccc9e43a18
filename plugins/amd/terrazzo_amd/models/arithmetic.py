"""Instructions that work on each lane alone."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from terrazzo.simulator import Array, Block, Call, Model, Models, floats, reinterpret

from terrazzo_amd.chips import Chip

#: s_setreg's operand for the bit FP16_OVFL: register 1, which is MODE, at offset 23.
_SATURATE = 1 | 23 << 6
_ESTIMATES = {
    "exp2": np.exp2,
    "log": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsq": lambda x: 1 / np.sqrt(x),
}


def float8_type(chip: Chip, name: str) -> Any:
    """What "fp8" or "bf8" means. gfx942's have no infinity or negative zero; later chips follow the OCP."""
    if chip.isa == "gfx942":
        return ml_dtypes.float8_e4m3fnuz if name == "fp8" else ml_dtypes.float8_e5m2fnuz
    return ml_dtypes.float8_e4m3fn if name == "fp8" else ml_dtypes.float8_e5m2


def register(models: Models, chip: Chip) -> None:
    @models.factory(rf"llvm\.amdgcn\.({'|'.join(_ESTIMATES)})\.f32")
    def estimate(call: Call, name: str) -> Model:
        """These instructions flush denormals. The hardware may be off by an ulp; the model is not."""
        function = _ESTIMATES[name]
        return lambda block, x: floats.flush(function(floats.flush(x).astype(np.float64)).astype(np.float32))

    @models.model(r"llvm\.amdgcn\.perm")
    def permute_bytes(block: Block, high: Array, low: Array, selector: Array) -> Array:
        """After the eight bytes, a selector can name the signs of the four halves, zeros, or ones."""
        data = np.hstack([reinterpret(low, np.uint8), reinterpret(high, np.uint8)])
        ends = np.broadcast_to(np.array([0, 255], np.uint8), (len(data), 2))
        choices = np.hstack([data, (data[:, 1::2] >> 7) * np.uint8(255), ends])
        picked = np.take_along_axis(choices, np.minimum(reinterpret(selector, np.uint8), 13), axis=1)
        return reinterpret(picked, np.uint32)[:, 0]

    @models.factory(r"llvm\.amdgcn\.cvt\.f32\.(fp8|bf8)")
    def from_float8(call: Call, name: str) -> Model:
        type = float8_type(chip, name)
        return lambda block, word, _: reinterpret(word, type)[:, call.constants[1]].astype(np.float32)

    @models.factory(r"llvm\.amdgcn\.cvt\.pk\.f32\.(fp8|bf8)")
    def pair_from_float8(call: Call, name: str) -> Model:
        type, half = float8_type(chip, name), int(call.constants[1])
        return lambda block, word, _: reinterpret(word, type).reshape(-1, 2, 2)[:, half].astype(np.float32)

    @models.model(r"llvm\.amdgcn\.fmed3\.f32")
    def median(block: Block, a: Array, b: Array, c: Array) -> Array:
        """With a NaN among them, it is the least of the others."""
        ordered = np.sort([a, b, c], axis=0)
        return np.where(np.isnan(ordered[2]), ordered[0], ordered[1])

    @models.factory(r"llvm\.amdgcn\.s\.setreg")
    def set_mode(call: Call) -> Model | None:
        field, value = call.constants
        return (lambda block, *_: block.state.update({_SATURATE: value})) if field == _SATURATE else None

    @models.factory(r"llvm\.amdgcn\.cvt\.pk\.(fp8|bf8)\.f32")
    def to_float8(call: Call, name: str) -> Model:
        """What is too large becomes infinity, or NaN where there is none, unless the mode saturates."""
        type = float8_type(chip, name)
        largest = float(ml_dtypes.finfo(type).max)

        def model(block: Block, first: Array, second: Array, old: Array, _: Array) -> Array:
            halves = reinterpret(old, np.uint16).copy()
            pair = np.stack([first, second], axis=1)
            if block.state.get(_SATURATE):
                pair = np.where(np.isinf(pair), pair, np.clip(pair, -largest, largest))
            halves[:, int(call.constants[3])] = pair.astype(type).view(np.uint16)[:, 0]
            return halves.view(np.uint32)[:, 0]

        return model
