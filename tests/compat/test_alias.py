"""`import triton` gives terrazzo. The alias cannot be undone, so each test has its own process."""

import os

import pytest

WHOSE = "import triton, terrazzo; print(triton.jit is terrazzo.jit)"


@pytest.fixture
def other_triton(write):
    write(
        "installed/triton-2.0.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: triton\nVersion: 2.0.0\n"
    )
    write("installed/triton/ops.py", "")
    return write("installed/triton/__init__.py", "jit = None\n").parent.parent


def test_every_name_in_the_table_exists(aliased):
    count = aliased("""
        import importlib.util
        from terrazzo.compat._modules import ALIASES, FACADES

        if not importlib.util.find_spec("torch"):
            del FACADES["triton.tools.mxfp"]
        values = []
        for name in [*FACADES, *ALIASES]:
            module = importlib.import_module(name)
            if name in FACADES:
                values += [getattr(module, attribute) for attribute in dir(module)]
        print(len(values))
    """)
    assert int(count) > 200


def test_both_names_give_the_same_objects(aliased):
    aliased("""
        import terrazzo, triton
        import triton.language as tl
        import triton.language.core
        from triton.compiler.compiler import ASTSource
        from triton.runtime.driver import driver
        from triton.runtime.jit import JITFunction

        assert tl is terrazzo.language and tl.__name__ == tl.__spec__.name == "terrazzo.language"
        assert triton.language.core is terrazzo.language.core and triton.knobs is terrazzo.knobs
        assert triton.runtime.driver is driver is terrazzo.driver
        assert triton.runtime.jit.JITFunction is JITFunction is terrazzo.JITFunction
        assert triton.compiler.compiler.ASTSource is ASTSource is terrazzo.ASTSource
        assert isinstance(driver.active, triton.backends.backends["cpu"].driver)
    """)


def test_libdevice_is_under_every_vendors_name(aliased):
    aliased("""
        import importlib
        import triton.language as tl
        from triton.language.extra.cuda.libdevice import rsqrt

        assert rsqrt is tl.extra.libdevice.rsqrt is tl.extra.hip.libdevice.rsqrt
        assert importlib.import_module("triton.language.extra.cpu.libdevice").rsqrt is rsqrt
    """)


def test_what_programs_probe_for_is_absent(aliased, other_triton):
    aliased(
        """
        import importlib, importlib.util, triton, pytest

        for name in ["fb", "ops", "tools.experimental_descriptor", "language.extra.tlx", "language.nothing"]:
            assert importlib.util.find_spec(f"triton.{name}") is None
            with pytest.raises(ModuleNotFoundError):
                importlib.import_module(f"triton.{name}")
        assert not hasattr(triton.compiler.compiler, "AttrsDescriptor")
        assert not hasattr(triton.backends.compiler, "AttrsDescriptor")
        assert not hasattr(triton.runtime.jit, "create_specialize_impl")
        """,
        PYTHONPATH=other_triton,
    )


def test_install_wins_over_an_installed_triton_and_leaves_it_alone(python, other_triton):
    before = sorted(other_triton.rglob("*"))
    program = f"""
import importlib.metadata, importlib.util, os, sys, terrazzo.compat
terrazzo.compat.install()
state = list(sys.path), list(sys.meta_path), dict(os.environ)
terrazzo.compat.install()
assert state == (sys.path, sys.meta_path, dict(os.environ))
assert "installed" not in importlib.util.find_spec("triton").origin
{WHOSE}
terrazzo.compat.install()
print(triton.__version__, importlib.metadata.version("triton"), "torch" in sys.modules)
"""
    assert python("-c", program, PYTHONPATH=other_triton).stdout == "True\n3.9.0 3.9.0 False\n"
    assert sorted(other_triton.rglob("*")) == before
    assert python("-c", WHOSE, PYTHONPATH=other_triton).stdout == "False\n"


def test_it_wins_over_a_triton_beside_the_script(aliased, write):
    write("triton/__init__.py", "jit = None\n")
    assert aliased(WHOSE) == "True\n"


def test_install_refuses_to_mix_with_a_triton_already_imported(python, other_triton):
    program = "import triton, terrazzo.compat; terrazzo.compat.install()"
    assert "already imported" in python("-c", program, status=1, PYTHONPATH=other_triton).stderr


def test_child_processes_get_the_alias(python, write, other_triton):
    script = write(
        "parent.py",
        f"""
        import multiprocessing, os, subprocess, sys
        import terrazzo.compat

        if __name__ == "__main__":
            terrazzo.compat.install()
            command = [sys.executable, "-c", {WHOSE!r}]
            subprocess.run(command, check=True)
            subprocess.run(command, check=True, env={{"PYTHONPATH": os.pathsep.join(sys.path)}})
            child = multiprocessing.get_context("spawn").Process(target=exec, args=({WHOSE!r},))
            child.start()
            child.join()
        """,
    )
    assert python(script, PYTHONPATH=other_triton).stdout == "True\n" * 3


def test_an_existing_sitecustomize_still_runs_once(aliased, write):
    folder = write(
        "custom/sitecustomize.py", "import sys; sys.runs = getattr(sys, 'runs', 0) + 1; X = 7"
    ).parent
    program = "import sys, sitecustomize; print(sys.runs, sitecustomize.X, 'terrazzo' in sys.modules)"
    assert aliased(program, PYTHONPATH=f"{folder}{os.pathsep}") == "1 7 False\n"


def test_a_kernel_written_for_triton_runs(aliased, mode):
    output = aliased("""
        import numpy as np
        import triton
        import triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4})], key=["n"])
        @triton.jit
        def square(x, y, n, BLOCK: tl.constexpr):
            i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            value = tl.load(x + i, i < n)
            tl.store(y + i, value * value, i < n)

        y = np.zeros(5, np.int32)
        square[lambda meta: (triton.cdiv(5, meta["BLOCK"]),)](np.arange(5), y, 5)
        print(y.tolist())
    """)
    assert output == "[0, 1, 4, 9, 16]\n"
