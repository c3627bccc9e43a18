"""`perf_report`."""

import sys

import pytest
from terrazzo.testing import Benchmark, perf_report

SWEEP = Benchmark(
    ["m", "n"], [2, (3, 10)], "op", ["+", "*"], ["Sum", "Product"], "ops", {"scale": 1}, ylabel="ms"
)


@perf_report(SWEEP)
def arithmetic(m, n, op, scale, offset=0.0):
    return (m + n) * scale + offset if op == "+" else (m * n + offset, 0, 100)


def test_the_table(capsys):
    arithmetic.run(print_data=True, diff_col=True, offset=0.5)
    assert capsys.readouterr().out.splitlines() == [
        "ops:",
        "m   n  Sum (ms)  Product (ms)    Diff",
        "2   2     4.500         4.500   0.000",
        "3  10    13.500        30.500  17.000",
    ]


def test_the_files(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    arithmetic.run(save_path=tmp_path / "new", save_precision=1)
    assert (tmp_path / "new/ops.csv").read_text().split("\n")[1:3] == ["2,2,4.0,4.0", "3,10,13.0,30.0"]
    assert (tmp_path / "new/ops.png").read_bytes().startswith(b"\x89PNG")
    assert "ops.png" in (tmp_path / "new/results.html").read_text()


def test_the_frame():
    pytest.importorskip("pandas")
    assert arithmetic.run(return_df=True)["Product (ms)"].tolist() == [4, 30]


def test_measurements_are_kept_without_matplotlib(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.warns(UserWarning, match="matplotlib is not installed"):
        arithmetic.run(show_plots=True, save_path=tmp_path)
    assert (tmp_path / "ops.csv").exists()
