"""Questions about the target that kernels are compiled for. Interpreted kernels have no target."""

from __future__ import annotations

from terrazzo import knobs
from terrazzo.errors import TargetError
from terrazzo.plugin import Target
from terrazzo.runtime.driver import current_target


def is_interpreter() -> bool:
    return bool(knobs.runtime.interpret)


def get_current_target() -> Target | None:
    if is_interpreter():
        return None
    try:
        return current_target()
    except TargetError:
        return None


def _arch(backend: str) -> str:
    """The target's architecture if it is this back end's, else the empty string."""
    target = get_current_target()
    return str(target.arch) if target is not None and target.backend == backend else ""


def _compute_capability() -> int:
    return int("".join(filter(str.isdigit, _arch("cuda"))) or 0)


def is_cpu() -> bool:
    return bool(_arch("cpu"))


def is_xpu() -> bool:
    return bool(_arch("xpu"))


def is_cuda() -> bool:
    return bool(_arch("cuda"))


def is_ampere_or_newer() -> bool:
    return _compute_capability() >= 80


def is_hopper() -> bool:
    return 90 <= _compute_capability() < 100


def is_hopper_or_newer() -> bool:
    return _compute_capability() >= 90


def is_blackwell() -> bool:
    """Blackwell with tensor memory, which leaves out the consumer chips of `is_sm12x`."""
    return 100 <= _compute_capability() < 120


def is_blackwell_ultra() -> bool:
    return _compute_capability() == 103


def is_sm12x() -> bool:
    return 120 <= _compute_capability() < 130


def is_hip() -> bool:
    return bool(_arch("hip"))


def is_hip_cdna2() -> bool:
    return _arch("hip") == "gfx90a"


def is_hip_cdna3() -> bool:
    return _arch("hip") == "gfx942"


def is_hip_cdna4() -> bool:
    return _arch("hip") == "gfx950"


def is_hip_cdna3_or_newer() -> bool:
    return is_hip_cdna3() or is_hip_cdna4()


def is_hip_cdna() -> bool:
    return is_hip_cdna2() or is_hip_cdna3_or_newer()


def is_hip_rdna3() -> bool:
    return _arch("hip").startswith(("gfx110", "gfx115"))


def is_hip_rdna4() -> bool:
    return _arch("hip").startswith("gfx120")


def is_hip_rdna() -> bool:
    return is_hip_rdna3() or is_hip_rdna4()


def is_hip_gfx1250() -> bool:
    return _arch("hip") == "gfx1250"


def supports_tma(byval_only: bool = False) -> bool:
    """Whether tensor descriptors go to a tensor memory accelerator, or to the interpreter's model of one.

    Descriptors work on the other targets too, through ordinary loads and stores.
    """
    return is_interpreter() or is_hopper_or_newer()


def supports_ws() -> bool:
    """Whether a loop may ask for warp specialisation."""
    return is_interpreter() or is_hopper_or_newer()
