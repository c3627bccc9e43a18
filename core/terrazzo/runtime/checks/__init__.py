"""The checks for races and for NaNs, which the interpreter and a back end on the host share.

| Module | Job |
|---|---|
| `sites` | Describes each access of a kernel |
| `plans` | Works out which of those matter in one launch |
| `monitor` | Runs a launch one program at a time, under the `native` monitor, whose state is in `layout` |
| `races` | Words what the monitor has found |
| `nans` | Adds to a kernel the code that stops it before it stores a NaN of its own making |
| `births` | The same for the interpreter, where the code also finds the op that made the NaN |
| `interpreted` | Joins these to the interpreter |
"""
