"""What libraries import from Triton about AMD's GPUs."""

from __future__ import annotations

from terrazzo_amd.backend import HIPBackend as HIPBackend
from terrazzo_amd.backend import HIPOptions as HIPOptions
from terrazzo_amd.driver import HIPDriver as HIPDriver
