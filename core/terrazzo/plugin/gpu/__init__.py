"""What the plugins for GPUs share. `launcher` and `report_writer` wait until a kernel needs them."""

from terrazzo.plugin.gpu.driver import GPUDriver, count_visible
from terrazzo.plugin.gpu.options import GPUOptions

__all__ = ["GPUDriver", "GPUOptions", "count_visible"]
