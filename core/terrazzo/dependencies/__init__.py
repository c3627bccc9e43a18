"""What a kernel's IR was made from, besides the types of its arguments.

The front end reads Python's state through a `Record`, which gives two things. Its `Guards` tell a launch in
this process that nothing has changed. Its `steps` let another process make the same reads, and so find the
compiled kernel without running the front end.
"""

from terrazzo.dependencies.guards import Guards
from terrazzo.dependencies.record import Record, active_record, recording

__all__ = ["Guards", "Record", "active_record", "recording"]
