"""Memory that cannot be touched."""

import ctypes
import mmap
import os


def protect(address, readable=False):
    """Make the page at this address read-only, or else inaccessible."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if os.name == "nt":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1 + readable, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, mmap.PROT_READ * readable) == 0
