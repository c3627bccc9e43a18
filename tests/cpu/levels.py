"""The instruction sets that tests can run code for on this machine."""

import dataclasses

from terrazzo_cpu.chips import CHIPS, host_chip, runs_here

LIKE_V4 = "like-v4"
LEVELS = [name for name, chip in CHIPS.items() if runs_here(chip)]
LEVELS += [LIKE_V4] * ("x86-64-v4" not in LEVELS)


def like_v4():
    """AVX-512's vector width, register count and masks on the host's instructions, for hosts that lack it."""
    host, shape = host_chip(), {"vector_bytes": 64, "vector_registers": 32, "masked_bits": 8}
    shape["multiplies_pairs"] = False  # that instruction cannot be split into the host's
    return dataclasses.replace(host, name=LIKE_V4, cpu=host.for_llvm.cpu, **shape)
