"""The state of a monitored launch, as Python and the native monitor both see it."""

from __future__ import annotations

import enum
from ctypes import POINTER, Structure, c_bool, c_int64, c_uint32, c_uint64, c_void_p

#: Each level of a vector clock's trie takes this many bits of a program's number.
CLOCK_BITS = 3


class Access(enum.IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC_READ = 2
    ATOMIC_WRITE = 3

    @property
    def writes(self) -> bool:
        return self in (Access.WRITE, Access.ATOMIC_WRITE)

    @property
    def is_atomic(self) -> bool:
        return self in (Access.ATOMIC_READ, Access.ATOMIC_WRITE)

    def conflicts_with(self, other: Access) -> bool:
        return (self.writes or other.writes) and not (self.is_atomic and other.is_atomic)


class Reply(enum.IntEnum):
    """What the monitor tells a program that is about to access memory."""

    #: End the launch: `Monitor.stop` says why.
    STOP = 0
    GO = 1
    #: Describe the access again, with the address and the value of each lane.
    SHOW_LANES = 2
    #: Let the other programs run, and then ask again.
    GIVE_WAY = 3


class Start(enum.IntEnum):
    """What the monitor tells a program that is about to start."""

    #: It has started on another thread, or is left out of a trial.
    SKIP = 0
    AS_ITSELF = 1
    #: It must take the ids of the program that is as far from the grid's end as it is from the start.
    MIRRORED = 2


class Stop(enum.IntEnum):
    NONE = 0
    RACE = 1
    NO_MEMORY = 2


class Duties(Structure):
    """What the monitor does at one site in this run."""

    _fields_ = (
        ("access", c_uint32),
        ("width", c_uint32),  # of an element, in bytes
        ("shadowed", c_bool),  # whether to look for races
        ("journaled", c_bool),  # whether to save what it overwrites
        ("acquires", c_bool),
        ("releases", c_bool),
        ("compares", c_bool),  # a compare-and-swap, whose values are the expected ones
        ("polls", c_bool),
        ("yields", c_bool),  # whether a program that is not waiting may be made to give way
        ("last_polled", c_uint64),  # an address
    )


class Buffer(Structure):
    """Memory that grows, and may move when it does."""

    _fields_ = (("data", c_void_p), ("used", c_int64), ("capacity", c_int64))


class Actor(Structure):
    """The program that is running. Programs are numbered with axis 0 changing fastest."""

    _fields_ = (
        ("program", c_uint32),
        ("epoch", c_uint32),  # 1, plus the releases that it has made
        ("clock", c_uint32),  # see `native/clocks.py`
        ("chances", c_uint32),  # to yield, since it last gave way
        ("impatience", c_int64),  # grows as it polls
    )


class Race(Structure):
    """The running program's access, and its rival: the earlier access that it is not ordered after."""

    _fields_ = (
        ("address", c_uint64),
        ("program", c_uint32),
        ("site", c_uint32),
        ("rival_program", c_uint32),
        ("rival_site", c_uint32),
        ("lanes", c_int64 * 2),  # if the two are lanes of one store
    )


class Settings(Structure):
    _fields_ = (
        ("programs", c_int64),
        ("grid", c_int64 * 3),
        ("margins", c_int64 * 3),  # a trial runs the programs that are this near an end of every axis
        ("duties", POINTER(Duties)),
        ("clock_levels", c_uint32),  # 0 if no atomic orders programs
        ("spare_turns", c_uint32),  # how often programs may still be made to yield
        ("is_parallel", c_bool),  # the programs run as they usually do, and no site has duties
        ("is_trial", c_bool),  # the last program runs first
        ("keeps_journal", c_bool),  # from one program to the next
    )


#: The functions of the native monitor that a running kernel calls.
ENTRIES = ("begin", "touch_box", "touch_lanes")


class Monitor(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ENTRIES),
        ("give_way", c_void_p),  # a function of Python's, which sets `resumed` unless the launch must end
        ("resumed", c_bool),
        ("settings", Settings),
        ("started", c_int64),  # programs
        ("checkpoint", c_int64),  # the program at whose start the journal begins
        ("actor", Actor),
        ("stop", c_uint32),
        ("race", Race),
        ("journal", Buffer),
        ("arena", Buffer),  # see `native/arena.py`, also for the next three
        ("table", c_uint32),
        ("slots", c_uint64),
        ("filled", c_uint64),
        # The access that is being made: its site, that site's duties, and its number within the run.
        ("site", c_uint32),
        ("duties", POINTER(Duties)),
        ("serial", c_uint64),
    )
