"""Plugins beside one another: several that take the host's tensors, and one that only adds builtins."""

CHOICES = """
    import numpy as np, terrazzo, terrazzo.language as tl
    from terrazzo import knobs
    from terrazzo_acme.driver import DeviceDriver

    def where():
        @terrazzo.jit
        def kernel(x):
            tl.store(x, 1)

        print(kernel[(1,)](x := np.zeros(1)).metadata.target.backend * int(x[0]))

    where()
    print(terrazzo.driver.active.get_current_target().backend)
    for knob in ("override_arch", "default_backend"):
        with knobs.runtime.scope():
            setattr(knobs.runtime, knob, "acme")
            where()
    where()
    terrazzo.driver.set_active(DeviceDriver())
    where()
"""


def test_a_second_plugin_for_the_host_runs_only_when_it_is_chosen(acme, python, write):
    printed = python(write("choices.py", CHOICES), TERRAZZO_DISABLE_PLUGINS="nvidia,amd").stdout
    assert printed.split() == ["cpu", "cpu", "acme", "acme", "cpu", "acme"]


BUILTINS = """
    import terrazzo.language as tl
    from terrazzo.plugin import hookimpl

    def helper():
        return NUMBER

    @tl.core.builtin
    def number(_semantic=None):
        return tl.constexpr(helper())

    @hookimpl
    def terrazzo_language_extras():
        return {"mine": __name__}
"""

USE = """
    import numpy as np, terrazzo, terrazzo.language as tl

    @terrazzo.jit
    def kernel(x):
        tl.store(x, tl.extra.mine.number())

    kernel[(1,)](x := np.zeros(1, int))
    print(x[0])
"""


def test_the_source_of_a_plugins_builtins_is_in_the_key(install, python, write):
    install(write("mine/pyproject.toml", '[project.entry-points.terrazzo]\nmine = "mine"').parent)
    for number in ("1", "22"):
        write("mine/mine.py", BUILTINS.replace("NUMBER", number))
        assert python(write("use.py", USE)).stdout.strip() == number
