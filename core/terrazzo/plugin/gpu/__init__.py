"""What the plugins for GPUs share. `report_writer` is left out here, since it imports the compiler."""

from terrazzo.plugin.gpu.driver import GPUDriver, count_visible
from terrazzo.plugin.gpu.launcher import GPULauncher
from terrazzo.plugin.gpu.options import GPUOptions

__all__ = ["GPUDriver", "GPULauncher", "GPUOptions", "count_visible"]
