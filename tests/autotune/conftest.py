"""Whether a tuning has the process to itself."""

import threading

import pytest
from terrazzo.runtime.tuning import sandbox as autotune_sandbox


@pytest.fixture(params=["alone", "beside a thread"])
def company(request, monkeypatch):
    """Trials run in place only if no other thread might use the memory."""
    if request.param == "alone":  # earlier tests may have left threads behind
        monkeypatch.setattr(autotune_sandbox, "_is_only_thread", lambda: True)
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()
