"""Running the user's program as a child, for the options that report on it afterwards."""

from __future__ import annotations

import os
import signal
import subprocess

from terrazzo.host.systems import system


def run_and_wait(command: list[str], **variables: str) -> int:
    """A program that is interrupted still gets its report. A terminal sends Ctrl-C to the child itself."""
    child = subprocess.Popen(command, env=os.environ | variables)
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    on_terminate = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    try:
        return system.exit_status(child.wait())
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
        signal.signal(signal.SIGTERM, on_terminate)
