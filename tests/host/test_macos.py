"""Code for Apple's chips, which is compiled and linked here, but not run.

`tox -e macos` takes every conformance case, and adds Apple's headers and list of symbols from `ziglang`.
"""

import ctypes
import functools
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from terrazzo import knobs
from terrazzo.codegen.llvm import machine
from terrazzo.codegen.llvm.systems import machine_for, posix
from terrazzo.host.systems import macos
from terrazzo.plugin import Capabilities
from terrazzo.runtime.replay import replay_code
from terrazzo.testing.conformance.catalog import cases
from terrazzo.testing.conformance.subject import Subject
from terrazzo_cpu.pool import signals

ALL = bool(os.environ.get("TERRAZZO_TEST_ALL_OF_MACOS"))
FEW = ("printed_text", "a_lock", "floats_round_to_their_own_type[float16", "dot.dot[int8")
MACOS = machine_for("macos", "aarch64")
#: What starts each symbol in Mach-O. A Mac's JIT adds it by itself.
PREFIX = "" if sys.platform == "darwin" else "_"

pytestmark = pytest.mark.needs("jitlink")

#: The functions of the system that generated code may call, with the types that it takes them to have.
FUNCTIONS = {
    "aligned_alloc": "void *(size_t, size_t)",
    "bzero": "void (void *, size_t)",
    "clock_gettime": "int (clockid_t, struct timespec *)",
    "dprintf": "int (int, const char *, ...)",
    "fegetenv": "int (fenv_t *)",
    "fesetenv": "int (const fenv_t *)",
    "fmod": "double (double, double)",
    "fmodf": "float (float, float)",
    "free": "void (void *)",
    "memcpy": "void *(void *, const void *, size_t)",
    "memset": "void *(void *, int, size_t)",
    "pthread_cond_broadcast": "int (pthread_cond_t *)",
    "pthread_cond_init": "int (pthread_cond_t *, const pthread_condattr_t *)",
    "pthread_cond_wait": "int (pthread_cond_t *, pthread_mutex_t *)",
    "pthread_create": "int (pthread_t *, const pthread_attr_t *, void *(*)(void *), void *)",
    "pthread_detach": "int (pthread_t)",
    "pthread_getspecific": "void *(pthread_key_t)",
    "pthread_key_create": "int (pthread_key_t *, void (*)(void *))",
    "pthread_mutex_init": "int (pthread_mutex_t *, const pthread_mutexattr_t *)",
    "pthread_mutex_lock": "int (pthread_mutex_t *)",
    "pthread_mutex_unlock": "int (pthread_mutex_t *)",
    "pthread_self": "pthread_t (void)",
    "pthread_setspecific": "int (pthread_key_t, const void *)",
    "raise": "int (int)",
    "sched_yield": "int (void)",
    "signal": "sig_t (int, sig_t)",
    "strlen": "size_t (const char *)",
    "usleep": "int (unsigned)",
    "write": "ssize_t (int, const void *, size_t)",
}
#: Those that only `host/systems` calls.
FUNCTIONS_FOR_PYTHON = {
    "_dyld_get_image_name": "const char *(uint32_t)",
    "_dyld_image_count": "uint32_t (void)",
    "fflush": "int (FILE *)",
    "sigaction": "int (int, const struct sigaction *, struct sigaction *)",
    "sysctlbyname": "int (const char *, void *, size_t *, void *, size_t)",
}

_numbers = itertools.count()


@functools.cache
def _jit():
    """With the linker that terrazzo uses on a Mac, which takes Mach-O on Linux too."""
    machine._llvm()
    return llvm.create_lljit_compiler(use_jit_link=True)


@pytest.fixture
def link(tmp_path):
    """`link(code, *exports)` loads a Mach-O object, which may use only `FUNCTIONS` and `more`."""

    def link(code, *exports, more=()):
        assert code.startswith(b"\xcf\xfa\xed\xfe\x0c\0\0\1")
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for name in (*FUNCTIONS, *more):
            builder.import_symbol(PREFIX + name, 1 << 46)
        for name in exports:
            builder.export_symbol(PREFIX + name)
        library = builder.link(_jit(), f"macos{next(_numbers)}")
        assert all(library[PREFIX + name] for name in exports)
        if ALL:
            (tmp_path / "code.o").write_bytes(code)
            link_with_lld(tmp_path / "code.o", more)

    return link


def link_with_lld(path, from_python=()):
    """Against the symbols that Apple's SDK lists for libSystem."""
    lld = next(filter(None, map(shutil.which, ["ld64.lld", "ld64.lld-19"])), None)
    assert lld, "needs ld64.lld, which is in Debian's lld-19"
    zig = importlib.util.find_spec("ziglang").submodule_search_locations[0]
    options = ["-dylib", "-arch", "arm64", "-platform_version", "macos", "11.0", "11.0", "-fatal_warnings"]
    options += [word for name in from_python for word in ("-U", f"_{name}")]
    subprocess.run(
        [lld, *options, path, f"{zig}/lib/libc/darwin/libSystem.tbd", "-o", f"{path}.dylib"], check=True
    )


@pytest.mark.parametrize("name", [name for name in cases() if ALL or any(word in name for word in FEW)])
def test_a_conformance_case_compiles_and_links(name, link):
    kernels = []

    def compile_and_interpret(kernel, *args, **kwargs):
        kernels.append(kernel.run(*args, **kwargs | {"warmup": True, "arch": "apple-m1"}))
        with knobs.runtime.scope():
            knobs.runtime.interpret = True
            kernel.run(*args, **kwargs)

    cases()[name].run(Subject(compile_and_interpret, Capabilities()))
    for kernel in kernels:
        hooks = re.findall(r'^@"(terrazzo\.\w+)" = weak', kernel.asm["llir"], re.MULTILINE)
        link(kernel.asm["obj"], kernel.metadata.symbol, *hooks)
    assert kernels or ALL  # some cases only check that a kernel is refused


@pytest.mark.parametrize("arch", ["apple-m1", "apple-m2", "apple-m4"])
def test_a_product_leaves_apples_register_alone(arch, example, link):
    a = np.ones((64, 64), np.float32)
    sizes = 64, 64, 64, *[64, 3] * 3, 32, 32, 32
    kernel = example("matmul").matmul_kernel.warmup(a, a, a, *sizes, grid=(1,), arch=arch)
    link(kernel.asm["obj"], kernel.metadata.symbol)
    assert re.search(r"\bx19\b", kernel.asm["asm"]) and not re.search(r"\b[xw]18\b", kernel.asm["asm"])


@pytest.mark.parametrize(
    ("text", "entry"),
    [(lambda: signals.module_text("macos"), "launch_grid"), (replay_code.module_text, "replay")],
    ids=["pool", "launcher"],
)
def test_the_code_that_runs_kernels_links(text, entry, link):
    from_python = set(re.findall(r'@"(_?Py\w+)"', text := text()))
    assert all(hasattr(ctypes.pythonapi, name) for name in from_python)
    link(machine.object_code(text, MACOS, tidy=True), f"terrazzo_{entry}", more=from_python)


def test_a_function_that_macos_lacks_is_noticed(link):
    text = "declare void @getauxval()\ndefine void @f() {\ncall void @getauxval()\nret void\n}"
    with pytest.raises(RuntimeError):
        link(machine.object_code(text, MACOS), "f")


@pytest.mark.skipif(not ALL, reason="needs Apple's headers; `tox -e macos` has them")
def test_apples_headers_agree(write):
    action, functions = macos._SignalAction, FUNCTIONS | FUNCTIONS_FOR_PYTHON
    facts = [
        *(f"__builtin_types_compatible_p(__typeof__({name}), {type})" for name, type in functions.items()),
        f"sizeof(struct sigaction) == {ctypes.sizeof(action)}",
        f"offsetof(struct sigaction, sa_sigaction) == {action.handler.offset}",
        f"offsetof(struct sigaction, sa_flags) == {action.flags.offset}",
        f"(SA_SIGINFO | SA_ONSTACK | SA_NODEFER) == {macos.MacOS._fault_flags}",
        f"MAP_PRIVATE == {macos.MacOS().private_mapping['flags']}",
        f"CLOCK_UPTIME_RAW == {posix.MacOSCalls._clock_id}",
        f"VM_REGION_BASIC_INFO_64 == {macos._VM_REGION_BASIC_INFO_64}",
        f"VM_REGION_BASIC_INFO_COUNT_64 == {macos._VM_REGION_BASIC_INFO_COUNT_64}",
        f"VM_PROT_READ == {macos._VM_PROT_READ} && VM_PROT_WRITE == {macos._VM_PROT_WRITE}",
        "offsetof(struct vm_region_basic_info_64, protection) == 0 && sizeof(mach_task_self_) == 4",
        "sizeof(pthread_mutex_t) <= 64 && sizeof(pthread_cond_t) <= 64 && sizeof(fenv_t) <= 64",
        "sizeof(pthread_t) == 8 && sizeof(pthread_key_t) == 8 && sizeof(clockid_t) == 4",
        "sizeof(struct timespec) == 16 && offsetof(struct timespec, tv_nsec) == 8",
        "SIGSEGV < 32 && SIGBUS < 32 && FE_DFL_ENV == &_FE_DFL_ENV && FE_DOWNWARD == 0x800000",
    ]
    headers = "fenv mach/mach mach-o/dyld math pthread sched signal stddef stdio stdlib string"
    symbols = [*functions, "_FE_DFL_ENV", "mach_task_self_", "mach_vm_region"]
    lines = [
        *(
            f"#include <{name}.h>"
            for name in [*headers.split(), "strings", "sys/mman", "sys/sysctl", "time", "unistd"]
        ),
        "int mach_vm_region();",  # its header is not among these
        *(f'_Static_assert({fact}, "");' for fact in facts),
        f"const void *symbols[] = {{{', '.join(f'&{name}' for name in symbols)}}};",
    ]
    source = write("facts.c", "\n".join(lines))
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos.11.0", "-w", "-c"]
    subprocess.run([*compiler, source, "-o", source.with_suffix(".o")], check=True)
    link_with_lld(source.with_suffix(".o"))
