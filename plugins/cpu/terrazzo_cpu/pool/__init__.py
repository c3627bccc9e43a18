"""The thread pool, which is native code and holds no GIL.

The grid is cut into a part for each thread, so that the same thread meets the same data from one launch to
the next. A thread that has finished its part helps with the others. Programs that may wait for earlier ones
must start in increasing order, so their grid is a single part. Those that may wait for any other are
taken one at a time, which leaves the rest to the helper threads of `helpers`.

`abi` and `loaded` are Python's side. The other modules are written with `codegen.llvm.clike`, and are
imported only when the pool is not in the cache.
"""
