"""The routes by which a kernel can come by a number, each as Python source.

In a route's texts, `$` is a suffix that keeps its names apart from other routes', and `V` is the number.
"""

import re
import textwrap
from typing import NamedTuple


class Route(NamedTuple):
    #: Gives the number in a kernel.
    expression: str
    #: Stands at the top level of the kernel's module.
    definition: str
    #: Makes the number `V` from then on.
    change: str
    #: Stands in the module `settings`.
    setting: str = ""
    #: What the launch passes for the constexpr `P$`.
    argument: str = "None"

    def spelt(self, suffix, value):
        texts = (textwrap.dedent(text).replace("$", str(suffix)) for text in self)
        return Route(*(re.sub(r"\bV\b", str(value), text) for text in texts))


HEADER = """
import collections, contextvars, dataclasses, enum, functools, operator, os, pathlib, types
import numpy as np
import terrazzo
import terrazzo.language as tl
import settings

def giving(number):
    constant = tl.constexpr(number)

    @terrazzo.jit
    def helper():
        return constant

    return helper

def module(**members):
    made = types.ModuleType("made")
    vars(made).update(members)
    return made

def reading(source):
    @terrazzo.jit
    def helper():
        return getattr(source, "gain")

    return helper

@terrazzo.jit
def gain_of(holder: tl.constexpr):
    return holder.gain
"""

PURE = "@terrazzo.constexpr_function\ndef f$():\n    return "
BUILTIN = "@tl.core.builtin\ndef f$(_semantic=None):\n    return "

#: Text can stand for all that these read, so another process finds their kernels without the front end.
PLAIN = {
    "helper": Route("f$()", "f$ = giving(V)", "f$ = giving(V)"),
    "helper's helper": Route(
        "f$()", "g$ = giving(V)\n@terrazzo.jit\ndef f$():\n    return g$()", "g$ = giving(V)"
    ),
    "edited helper": Route(
        "f$()", "@terrazzo.jit\ndef f$():\n    return V", "f$._unsafe_update_src('def f$():\\n    return V')"
    ),
    "closure": Route("f$()", "f$ = giving(V)", "f$.fn.__closure__[0].cell_contents = tl.constexpr(V)"),
    "default": Route(
        "f$()", "D$ = tl.constexpr(V)\n@terrazzo.jit\ndef f$(x=D$):\n    return x", "D$.value = V"
    ),
    "module's attribute": Route("settings.X$", "", "settings.X$ = V", "X$ = V"),
    "module's constexpr": Route("settings.X$", "", "settings.X$.value = V", "X$ = tl.constexpr(V)"),
    "module's list": Route("settings.X$[1]", "", "settings.X$[1] = V", "X$ = [0, V]"),
    "getattr": Route("getattr(settings, 'X$')", "", "settings.X$ = V", "X$ = V"),
    "absent attribute": Route(
        "f$()", "m$ = module()\n@terrazzo.jit\ndef f$():\n    return getattr(m$, 'x', V)", "m$.x = V"
    ),
    "module as a value": Route("gain_of(m$)", "m$ = module(gain=V)", "m$.gain = V"),
    "rebound module": Route(
        "m$.inner.gain", "m$ = module(inner=module(gain=V))", "m$.inner = module(gain=V)"
    ),
    "tuple of helpers": Route(
        "T$[0]()", "T$ = tl.constexpr((giving(V),))", "T$ = tl.constexpr((giving(V),))"
    ),
    "patched language": Route("tl.extra$()", "tl.extra$ = giving(V)", "tl.extra$ = giving(V)"),
    "shadowed builtin": Route(
        "f$()",
        "@terrazzo.jit\ndef f$():\n    return round(V)",
        "round = terrazzo.constexpr_function(lambda _: V)",
    ),
    "passed helper": Route("P$()", "f$ = reading(module(gain=V))", "f$ = reading(module(gain=V))", "", "f$"),
    "passed module": Route(
        "P$.inner.gain", "m$ = module(inner=module(gain=V))", "m$ = module(inner=module(gain=V))", "", "m$"
    ),
}

OPAQUE = {
    "class's attribute": Route("C$.gain", "class C$:\n    gain = V", "C$.gain = V"),
    "base's attribute": Route("C$.gain", "class B$:\n    gain = V\nclass C$(B$):\n    pass", "B$.gain = V"),
    "class's helper": Route("C$.f()", "class C$:\n    f = giving(V)", "C$.f = giving(V)"),
    "class method": Route(
        "C$.f()",
        "class C$:\n    gain = V\n    @classmethod\n    def f(cls):\n        return cls.gain",
        "C$.gain = V",
    ),
    "object": Route("O$.gain", "O$ = tl.constexpr(types.SimpleNamespace(gain=V))", "O$.value.gain = V"),
    "slot": Route(
        "O$.f()",
        """
        @dataclasses.dataclass(slots=True)
        class C$:
            gain: int
            def f(self):
                return self.gain
        O$ = tl.constexpr(C$(V))
        """,
        "O$.value.gain = V",
    ),
    "property": Route(
        "O$.gain",
        "class C$:\n    gain = property(lambda _: settings.X$ * 1.0)\nO$ = tl.constexpr(C$())",
        "settings.X$ = V",
        "X$ = V",
    ),
    "operator": Route(
        "O$ + 0",
        "class C$:\n    def __add__(self, _):\n        return settings.X$\nO$ = tl.constexpr(C$())",
        "settings.X$ = V",
        "X$ = V",
    ),
    "dict": Route("T$['a']", "T$ = tl.constexpr({'a': V})", "T$.value['a'] = V"),
    "object in a dict": Route(
        "T$['a'].gain", "T$ = tl.constexpr({'a': module(gain=V)})", "T$.value['a'].gain = V"
    ),
    "array": Route("T$[1000]", "T$ = tl.constexpr(np.full(2000, V))", "T$.value[1000] = V"),
    "enum": Route("E$.A.value", "E$ = enum.Enum('E', {'A': V})", "E$ = enum.Enum('E', {'A': V})"),
    "function's global": Route("f$()", f"G$ = V\n{PURE}G$", "G$ = V"),
    "function's module": Route(
        "f$()", f"{PURE}settings.X$['a'][0]", "settings.X$['a'][0] = V", "X$ = {'a': [V]}"
    ),
    "function's callee": Route(
        "f$()", f"{PURE}settings.g$()", "settings.g$ = lambda: V", "def g$():\n    return V"
    ),
    "reloaded code": Route(
        "f$()", f"{PURE}g$()\ndef g$():\n    return V", "g$.__code__ = (lambda: V).__code__"
    ),
    "partial": Route(
        "f$()", f"g$ = functools.partial(max, V)\n{PURE}g$(0)", "g$ = functools.partial(max, V)"
    ),
    "computed name": Route("f$()", f"{PURE}vars(settings)['X' + str($)]", "settings.X$ = V", "X$ = V"),
    "environment": Route(
        "f$()", f"os.environ['X$'] = 'V'\n{PURE}int(os.getenv('X$'))", "os.environ['X$'] = 'V'"
    ),
    "file": Route(
        "f$()",
        f"F$ = pathlib.Path('x$.txt')\nF$.write_text('V')\n{PURE}int(F$.read_text())",
        "F$.write_text('V')",
    ),
    "chain of dicts": Route(
        "f$()", f"D$ = {{0: V}}\nC$ = collections.ChainMap(D$)\n{PURE}C$[0]", "D$[0] = V"
    ),
    "user list": Route("f$()", f"L$ = collections.UserList([V])\n{PURE}L$[0]", "L$[0] = V"),
    "view of a dict": Route("f$()", f"D$ = {{0: V}}\nW$ = D$.values()\n{PURE}sum(W$)", "D$[0] = V"),
    "array of objects": Route("f$()", f"A$ = np.array([None, [V]], object)\n{PURE}A$[1][0]", "A$[1][0] = V"),
    "large table": Route("f$()", f"T$ = [V] * 5000\n{PURE}T$[7]", "T$[7] = V"),
    "config": Route(
        "f$()", f"C$ = terrazzo.Config({{'B': V}})\n{PURE}C$.all_kwargs()['B']", "C$.kwargs['B'] = V"
    ),
    "getter": Route(
        "f$()", f"g$ = operator.attrgetter('X$')\n{PURE}g$(settings)", "settings.X$ = V", "X$ = V"
    ),
    "format": Route("f$()", f"{PURE}int('{{0.X$}}'.format(settings))", "settings.X$ = V", "X$ = V"),
    "object's dict": Route(
        "f$()", f"O$ = types.SimpleNamespace(x=V)\n{PURE}sum(O$.__dict__.values())", "O$.x = V"
    ),
    "later attribute": Route("f$()", f"O$ = types.SimpleNamespace()\n{PURE}getattr(O$, 'x', V)", "O$.x = V"),
    "function's attribute": Route("f$()", f"g$ = lambda: g$.x\ng$.x = V\n{PURE}g$()", "g$.x = V"),
    "dispatch": Route(
        "f$()", f"g$ = functools.singledispatch(lambda _: V)\n{PURE}g$(0)", "g$.register(int, lambda _: V)"
    ),
    "memo that is cleared later": Route(
        "f$()",
        f"G$ = V\ng$ = functools.cache(lambda: G$)\n{PURE}g$()",
        "G$ = V\nlaunch(1)\ng$.cache_clear()",
    ),
    "counter that is read": Route(
        "f$()",
        "L$ = [V]\n@terrazzo.constexpr_function\ndef f$():\n    L$.append(0)\n    return L$[0]",
        "L$[0] = V",
    ),
    "builtin's context": Route(
        "f$()", f"C$ = contextvars.ContextVar('c', default=V)\n{BUILTIN}C$.get()", "C$.set(V)"
    ),
    "builtin's computed name": Route(
        "f$()", f"{BUILTIN}getattr(settings, 'X' + str($))", "settings.X$ = V", "X$ = V"
    ),
    "module's function": Route("settings.g$()", "", "settings.X$ = V", "X$ = V\ndef g$():\n    return X$"),
    "builtin's module": Route("f$()", f"{BUILTIN}settings.X$", "settings.X$ = V", "X$ = V"),
    "builtin's import": Route(
        "f$()",
        "@tl.core.builtin\ndef f$(_semantic=None):\n    from settings import X$\n    return X$",
        "settings.X$ = V",
        "X$ = V",
    ),
    "builtin's helper": Route("f$()", f"g$ = giving(V)\n{BUILTIN}g$()", "g$ = giving(V)"),
    "builtin's environment": Route(
        "f$()", f"os.environ['X$'] = 'V'\n{BUILTIN}int(os.environ['X$'])", "os.environ['X$'] = 'V'"
    ),
    "aggregate's method": Route(
        "A$(tl.program_id(0)).f()",
        """
        @terrazzo.aggregate
        class A$:
            x: tl.tensor
            GAIN = V
            @terrazzo.jit
            def f(self):
                return self.x + self.GAIN
        """,
        "A$.GAIN = V",
    ),
    "ufunc's helper": Route(
        "u$(tl.program_id(0))",
        "g$ = giving(V)\n@terrazzo.ufunc\ndef u$(x):\n    return x + g$()",
        "g$ = giving(V)",
    ),
    "ufunc's new body": Route(
        "u$(tl.program_id(0))",
        """
        @terrazzo.ufunc
        def u$(x):
            return x + V
        def body$(number):
            helper = giving(number)
            @u$.register("int32")
            def _(x):
                return x + helper()
        """,
        "body$(V)",
    ),
    "passed object's helper": Route(
        "P$.f()",
        "f$ = reading(module(gain=V))",
        "f$ = reading(module(gain=V))",
        "",
        "types.SimpleNamespace(f=f$)",
    ),
}
ROUTES = PLAIN | OPAQUE


def write_program(folder, values):
    """The module `program`, whose `launch(size)` returns the number of each route in `values`, by name."""
    routes = [ROUTES[name].spelt(suffix_of(name), value) for name, value in values.items()]
    parameters = "".join(f", P{suffix_of(name)}: tl.constexpr" for name in values)
    lines = [
        HEADER,
        *(route.definition for route in routes),
        f"@terrazzo.jit\ndef kernel(out, SIZE: tl.constexpr{parameters}):",
        *(f"    tl.store(out + {k}, {route.expression})" for k, route in enumerate(routes)),
        "def launch(size):",
        f"    out = np.zeros({len(routes)}, np.int32)",
        f"    kernel[(1,)](out, size, {', '.join(route.argument for route in routes)})",
        "    return out.tolist()",
    ]
    (folder / "program.py").write_text("\n".join(lines))
    (folder / "settings.py").write_text(
        "\n".join(["import terrazzo.language as tl", *(r.setting for r in routes)])
    )


def suffix_of(name):
    return list(ROUTES).index(name)


def change(name, value):
    return ROUTES[name].spelt(suffix_of(name), value).change
