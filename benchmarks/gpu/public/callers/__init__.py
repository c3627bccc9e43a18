"""A module for each package. Its `calls()` yields names, and functions that call the package as users do."""

import torch

PACKAGES = ("fla", "liger", "flag_gems", "vllm", "inductor", "tutorials")
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def tensor(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def leaf(*shape, dtype=BF16):
    return tensor(*shape, dtype=dtype).requires_grad_()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def train(function, *args, **kwargs):
    """A forward and a backward pass."""
    result = function(*args, **kwargs)
    result = result[0] if isinstance(result, tuple | list) else result
    result.backward(torch.zeros_like(result))
