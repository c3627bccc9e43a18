"""A cooperative scheduler: a grid's programs run one at a time, and one that waits gives way to the others.

A waiting program keeps its Python stack, and so needs a thread. Only the thread whose turn it is runs.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

ProgramId = tuple[int, int, int]

#: About as many programs as the largest GPUs keep resident.
MOST_WAITING = 8192


class Abandoned(BaseException):
    """Unwinds a waiting program after another has failed."""


class Turns:
    """`run_program` is called for each program, on the thread that calls `run` unless that one is waiting."""

    def __init__(
        self, programs: Iterator[Any], run_program: Callable[[Any], None], most_waiting: int = MOST_WAITING
    ) -> None:
        self._programs, self._run_program, self._most_waiting = programs, run_program, most_waiting
        #: Each waiting thread is blocked on its semaphore.
        self._waiting: collections.deque[threading.Semaphore] = collections.deque()
        self._helpers: list[threading.Thread] = []
        self._failure: BaseException | None = None

    def run(self) -> None:
        try:
            while program := next(self._programs, None):
                self._run_program(program)
            while self._waiting:
                self.give_way()
        except BaseException as error:
            self._failure = self._failure or error
            while self._waiting:
                self._waiting.popleft().release()
        for helper in self._helpers:
            helper.join()
        if self._failure:
            raise self._failure

    def give_way(self) -> None:
        """Let a new program run, or else the one that has waited longest. Returns at this one's next turn."""
        if self._failure:
            raise Abandoned
        self._waiting.append(turn := threading.Semaphore(0))
        if not self._start_helper():
            self._waiting.popleft().release()
        turn.acquire()
        if self._failure:
            raise Abandoned

    def _start_helper(self) -> bool:
        if len(self._waiting) > self._most_waiting or not (program := next(self._programs, None)):
            return False
        helper = threading.Thread(
            target=contextvars.copy_context().run, args=(self._help, program), daemon=True
        )
        helper.start()
        self._helpers.append(helper)
        return True

    def _help(self, program: Any) -> None:
        try:
            self._run_program(program)
        except BaseException as error:
            self._failure = self._failure or error
        # In a chain of programs that each wait for the next, only the last to wait can go on now.
        with contextlib.suppress(IndexError):  # after a failure, `run` lets them all go
            self._waiting.pop().release()
