"""`@terrazzo.ufunc`. A module of that name would hide the decorator as soon as it was imported.

A call goes down this list:

    function            binds the arguments, and picks a body for their common dtype and their device
    arrays, tensors     what differs between NumPy and torch; `autograd` adds gradients and torch.compile
    formula             a body with its types, as IR over scalars: `tracing` builds it, `tangents` derives it
    launch              lays out the results (`geometry`), checks `out=` (`collisions`), and runs a kernel
    kernel              puts loads and stores around a formula

`shortcut` takes a call that has been made often straight to its kernel.
"""

from terrazzo._ufunc.function import ufunc

__all__ = ["ufunc"]
