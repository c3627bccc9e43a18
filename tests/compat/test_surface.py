"""The names that libraries import either do their job, or say why they cannot when they are used."""


def test_gluon_imports_and_decorates_but_does_not_launch(aliased):
    aliased("""
        import numpy as np, pytest, triton
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl
        from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

        @gluon.constexpr_function
        def rows(warps):
            return gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [gl.constexpr(warps), 1], [1, 0]))

        ROWS = gl.constexpr(rows(4))
        assert ROWS.value.parent.warps_per_cta == [4, 1] and len({rows(4), rows(4), rows(8)}) == 2

        @gluon.aggregate
        class Ring:
            buffers: gl.shared_memory_descriptor
            source: tma.tensor_descriptor | gl.tensor

        @gluon.jit(do_not_specialize=["x"])
        def kernel(x, N: gl.constexpr):
            gl.store(x + gl.arange(0, N, layout=ROWS), 1)

        @triton.jit
        def caller(x):
            kernel(x, 32)

        x = np.zeros(32, np.int32)
        tuned = triton.autotune([triton.Config({"N": 16}), triton.Config({"N": 32})], key=[])(kernel)
        assert kernel.is_gluon() and not caller.is_gluon() and kernel.constexprs == [1]
        for use in [
            lambda: kernel[(1,)](x, 32),
            lambda: kernel.warmup(x, 32, grid=(1,)),
            lambda: triton.compile(triton.compiler.ASTSource(kernel, {"x": "*i32"}, {"N": 32})),
            lambda: triton.compile(gluon.GluonASTSource(kernel, {"x": "*i32"}, {"N": 32})),
            lambda: tuned[(1,)](x),
            lambda: caller[(1,)](x),
            lambda: mbarrier.init(None, 1),
        ]:
            with pytest.raises(triton.TritonError, match="imports Gluon code but does not compile it"):
                use()
        assert not hasattr(gl, "thread_barrier") and not x.any()
    """)


def test_questions_are_answered_or_refused(aliased):
    aliased(
        """
        import pytest, triton
        import triton.profiler as proton
        from triton._C.libtriton import get_cache_invalidating_env_vars, ir
        from triton.runtime._allocation import NullAllocator, _allocator
        from triton.runtime.build import compile_module_from_src

        before = get_cache_invalidating_env_vars()
        triton.knobs.language.fp32_default = "tf32x3"
        assert {*get_cache_invalidating_env_vars().values()} - {*before.values()} == {"tf32x3"}

        token = _allocator.set(print)
        assert _allocator.get() is print
        _allocator.reset(token)
        assert isinstance(_allocator.get(), NullAllocator)

        assert triton.testing._summarize_statistics([1.0, 3.0, 8.0], [0.5, 0.75], "mean") == [3.0, 5.5]
        with proton.scope("step", {"flops": 1}):
            assert proton.scope("inner")(abs)(-2) == 2
        for use, message in [
            (ir.context, "works on MLIR"),
            (compile_module_from_src, "C compiler"),
            (proton.start, "terrazzo run --profile"),
            (triton.testing.get_dram_gbps, "does not report its memory's speed"),
        ]:
            with pytest.raises(triton.TritonError, match=message):
                use()
    """,
        TERRAZZO_DEFAULT_BACKEND="cpu",
    )


def test_vendor_modules_import_without_their_plugins(aliased):
    aliased(
        """
        import pytest
        from triton.backends.amd.compiler import HIPOptions
        from triton.backends.nvidia.compiler import get_ptxas, min_dot_size
        from triton.language import float16
        from triton.tools.disasm import extract

        assert min_dot_size(None)(float16, float16) == (1, 1, 16)
        for name, use in [("amd", HIPOptions), ("nvidia", get_ptxas), ("nvidia", extract)]:
            with pytest.raises(NotImplementedError, match=f"needs the {name} plugin"):
                use()
    """,
        TERRAZZO_DISABLE_PLUGINS="nvidia,amd",
    )
