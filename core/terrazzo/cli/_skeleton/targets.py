"""The chips that this plugin compiles for."""

from terrazzo.plugin import Target

NAME = "skeleton"
#: By the names that `--arch` and TERRAZZO_OVERRIDE_ARCH take.
TARGETS = {NAME: Target(backend=NAME, arch=NAME, warp_size=1)}
