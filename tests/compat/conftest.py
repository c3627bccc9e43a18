import pytest


@pytest.fixture
def aliased(python, write):
    """Runs a program under the alias, which cannot be undone and so needs a process, and gives its output."""
    return lambda text, **env: python("-m", "terrazzo", "run", write("program.py", text), **env).stdout
