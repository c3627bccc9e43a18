"""Each GPU pass is a stage: it can be dumped, verified, timed and edited, and compiling can go back to it."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import ir, knobs
from terrazzo.codegen import simt
from terrazzo.codegen.simt.pipeline import inserted
from terrazzo.errors import IRError, OutOfResources
from terrazzo.tools.tensor_descriptor import TensorDescriptor
from terrazzo_nvidia.backend import CUDABackend


@terrazzo.jit
def product(a, b, c, K, SPECIALIZE: tl.constexpr):
    total = tl.zeros((64, 64), tl.float32)
    for done in tl.range(0, K, 32, warp_specialize=SPECIALIZE):
        total = tl.dot(a.load([0, done]), b.load([done, 0]), total)
    c.store([0, 0], total)


@pytest.fixture
def launch(simulate, monkeypatch, tmp_path):
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")

    def launch(specialize=True):
        a, b, c = np.ones((64, 96), np.float16), np.ones((96, 64), np.float16), np.zeros((64, 64), np.float32)
        descriptors = map(TensorDescriptor.from_tensor, (a, b, c), ([64, 32], [32, 64], [64, 64]))
        kernel = terrazzo.jit(product.fn)[(1,)](*descriptors, 96, specialize)
        assert (c == 96).all()
        return kernel

    return launch


def with_pass(monkeypatch, before, run):
    usual = CUDABackend.passes
    monkeypatch.setattr(
        CUDABackend, "passes", lambda *args: inserted(usual(*args), before, simt.Pass("mine", run))
    )


@pytest.mark.parametrize("specialize", [False, True])
def test_each_pass_is_timed_and_dumped_as_text_that_holds_all_its_decisions(specialize, launch, tmp_path):
    times = []
    with knobs.compilation.scope(), knobs.cache.scope():
        knobs.compilation.dump_ir, knobs.cache.dump_dir = True, tmp_path / "dump"
        knobs.compilation.listener = lambda **facts: times.extend(facts["times"].lowering_stages)
        kernel = launch(specialize)
    backend = CUDABackend(kernel.metadata.target)
    options = backend.parse_options({})
    names = [each.name for each in backend.passes(options)]
    assert [name for name, _ in times] == ["ttir", *names, "llir", "ptx", "cubin"]
    assert kernel.asm.keys().isdisjoint(names)

    dumps = {path.suffix[1:]: path for path in tmp_path.glob("dump/*/*")}
    text = kernel.asm["ttir"]
    for stage in backend.stages(options)[: len(names) + 1]:
        output = stage.run(ir.parse(text), {})
        text = output if stage.kept else ir.to_text(output)
        assert text == dumps[stage.name].read_text()


def test_the_pass_that_breaks_a_layout_is_named(launch, monkeypatch):
    def spoil(program):
        tile = next(op.result for op in program.function.body.ops if op.kind is ir.ops.broadcast)
        tile.type = tile.type.tile

    with_pass(monkeypatch, "allocate", spoil)
    with pytest.raises(IRError, match=r"the stage 'mine'.*has no layout"):
        launch()


def test_a_producer_that_does_not_fit_is_given_up_and_the_edited_passes_run_again(launch, monkeypatch):
    def limit_to(size):
        monkeypatch.setattr(
            CUDABackend, "max_shared_bytes", property(lambda _: size, lambda *_: None), raising=False
        )

    needed, roles = launch(specialize=False).metadata.shared, []
    with_pass(monkeypatch, "allocate", lambda program: roles.append(len(program.roles)))
    limit_to(needed - 1)
    with pytest.raises(OutOfResources, match=f"needs {needed} "):
        launch()
    limit_to(needed)
    assert launch().metadata.num_warps == 4
    assert roles == [1, 0, 1, 0]
