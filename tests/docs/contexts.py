"""For each page whose only samples are fragments, the program in which they replace `FRAGMENTS`."""

CONTEXTS = {
    "gpu-codegen.md": """
        from terrazzo import passes, simulator
        from tests.simt import paper

        x = np.arange(256, dtype=np.float32)
        function = paper.build("tl.store(x, tl.sum(tl.load(x + tl.arange(0, 256))))", {"x": x})
        instructions, rules = (), paper._RULES
        MyWriter = lambda hardware: paper.PaperWriter(hardware, contract=False)
        FRAGMENTS
        chip = simulator.Chip(32, paper.models, max_shared_bytes=1 << 20)
        simulator.Kernel(text, chip, 4, program.shared_bytes)((1, 1, 1), 0, [x.ctypes.data])
        assert x[0] == sum(range(256))
    """,
    "nvidia.md": """
        import types
        torch = types.SimpleNamespace(float32=np.float32)

        @terrazzo.jit
        def add(x, y, n):
            i = tl.arange(0, 1024)
            tl.store(y + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

        FRAGMENTS
        assert ".target sm_90" in kernel.asm["ptx"] and (kernel.n_regs > 0 or sys.platform == "darwin")
    """,
    # What Inductor makes of these is tested in tests/pytorch. Here they are only traced.
    "pytorch.md": """
        import torch

        @terrazzo.jit
        def scale_kernel(x, y, n, BLOCK: tl.constexpr = 16):
            i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(y + i, 2 * tl.load(x + i, i < n), i < n)

        model = torch.nn.ReLU()
        FRAGMENTS
        x = torch.linspace(-1, 1, 40)
        with torch.compiler.set_stance(force_backend="eager"):
            assert model(x).equal(x.relu()) and scaled_sine(x).equal(2 * x.sin())
    """,
}
NEEDS = {"nvidia.md": "terrazzo_nvidia", "pytorch.md": "torch"}
