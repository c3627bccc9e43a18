import pathlib

import pytest


@pytest.fixture(params=["cpu", "interpreter"])
def machine(request, monkeypatch):
    """The two places where the checks run."""
    monkeypatch.setenv("TERRAZZO_INTERPRET", str(int(request.param == "interpreter")))
    return request.param


@pytest.fixture
def source_at():
    """`source_at(span)` is the text that the span underlines."""

    def source_at(span):
        return (
            pathlib.Path(span.file)
            .read_text("utf-8")
            .splitlines()[span.line - 1][span.column : span.end_column]
        )

    return source_at
