"""terrazzo, standing in for Triton."""

from terrazzo.compat import _importer

_importer.adopt(__name__)
