import pytest
import terrazzo
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: runs only under `tox -e pytorch`")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def brief_tuning(monkeypatch):
    """Inductor tries each config once, and not for a tenth of a second."""
    from torch._inductor.runtime.benchmarking import Benchmarker

    monkeypatch.setattr(Benchmarker, "benchmark_cpu", lambda self, launch, **times: (launch(), 1.0)[1])


@pytest.fixture
def launched():
    """The names of the kernels that run."""
    names = set()

    def record(launch):
        names.add(launch.get()["name"])

    terrazzo.knobs.runtime.launch_enter_hook.add(record)
    yield names
    terrazzo.knobs.runtime.launch_enter_hook.remove(record)
