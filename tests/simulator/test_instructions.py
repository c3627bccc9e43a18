"""Functions in LLVM IR, each run three ways: by this processor, by the simulator, and by the simulator as the
PTX that LLVM makes of it."""

import ctypes
import random
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from terrazzo import simulator
from terrazzo.plugin import Target

THREADS = 256
MODELS = simulator.Models()
MODELS.model(r"llvm\.nvvm\.read\.ptx\.sreg\.tid\.x")(lambda block: block.thread)

KERNEL = """
define ptx_kernel void @kernel(ptr addrspace(1) %in, ptr addrspace(1) %out) {
  %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %from = getelementptr [3 x i64], ptr addrspace(1) %in, i32 %t
  %row = load [3 x i64], ptr addrspace(1) %from
  %a = extractvalue [3 x i64] %row, 0
  %b = extractvalue [3 x i64] %row, 1
  %c = extractvalue [3 x i64] %row, 2
  %r = call i64 CALLEE(i64 %a, i64 %b, i64 %c)
  %to = getelementptr i64, ptr addrspace(1) %out, i32 %t
  store i64 %r, ptr addrspace(1) %to
  ret void
}
"""
FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


def bits_of(type):
    count, element = re.fullmatch(r"<?(?:(\d+) x )?(\w+)>?", type).groups()
    return int(count or 1) * (FLOAT_BITS.get(element) or int(element[1:]))


def function(type, body, result=None):
    """`body` computes `%r` from `%a`, `%b` and `%c` of the type `T`. Every NaN comes back as zero."""
    result = result or type
    lines = ["define i64 @f(i64 %a.0, i64 %b.0, i64 %c.0) {"]
    for name in "abc":
        lines += [
            f"%{name}.1 = zext i64 %{name}.0 to i128",
            f"%{name}.2 = trunc i128 %{name}.1 to i{bits_of(type)}",
            f"%{name} = bitcast i{bits_of(type)} %{name}.2 to {type}",
        ]
    lines += [line.strip() for line in re.sub(r"\bT\b", type, body).split(";")]
    last = "%r"
    if result in FLOAT_BITS:
        lines += [f"%nan = fcmp uno {result} %r, %r", f"%n = select i1 %nan, {result} 0.0, {result} %r"]
        last = "%n"
    lines += [
        f"%r.0 = bitcast {result} {last} to i{bits_of(result)}",
        f"%r.1 = zext i{bits_of(result)} %r.0 to i128",
        "%r.2 = trunc i128 %r.1 to i64",
    ]
    return "\n".join([*lines, "ret i64 %r.2", "}"])


def operands(type):
    """Random bits, numbers near one another, and the ends of ranges."""
    rng = np.random.default_rng(0)
    if type in ("float", "double"):
        dtype = np.dtype(f"f{bits_of(type) // 8}")
        ends = [0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -2.5, 1.0, 2.0**31, np.finfo(dtype).tiny / 4]
        pool = [*ends * 8, *rng.standard_normal(200) * 2.0 ** rng.integers(-4, 20, 200)]
        return rng.choice(np.array(pool, dtype).view(f"u{dtype.itemsize}"), (THREADS, 3)).astype(np.uint64)
    ends = [number % 2**64 for bits in (0, 7, 15, 31, 63) for number in (2**bits, 2**bits - 1, -(2**bits))]
    pool = np.concatenate([np.array(ends * 4, np.uint64), rng.integers(0, 2**64, 100, np.uint64)])
    return rng.choice(pool, (THREADS, 3))


def machine(triple, cpu="", features=""):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2)


def optimized(text, target):
    module = llvm.parse_assembly(text)
    module.verify()
    builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(3))
    builder.getModulePassManager().run(module, builder)
    return module


def host():
    return machine(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def on_processor(text, inputs):
    with llvm.create_mcjit_compiler(optimized(text, host()), host()) as engine:
        engine.finalize_object()
        native = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 4)(engine.get_function_address("f"))
        return np.array([native(*row) for row in inputs.tolist()], np.uint64)


def simulated(text, inputs, callee="@f", chip=None):
    out = np.zeros(THREADS, np.uint64)
    chip = chip or simulator.Chip(32, MODELS)
    kernel = simulator.Kernel(text + KERNEL.replace("CALLEE", callee), chip, THREADS // 32)
    kernel((1,), 0, [inputs.ctypes.data, out.ctypes.data])
    return out


def simulated_as_ptx(text, inputs):
    models = pytest.importorskip("terrazzo_nvidia.models")
    target = machine("nvptx64-nvidia-cuda", "sm_90", "+ptx84")
    ptx = target.emit_assembly(optimized(text, target))
    body = ptx[ptx.index("\n{") :].replace("$", "_").replace("ret;", "bra end;") + "end:"
    body = re.sub(r"st\.param[.\w]+\s+\[func_retval0\]", "mov.b64 $0", body)
    body = re.sub(
        r"ld\.param(?:\.v\d)?\.([a-z])(\d+)\s+(.*), \[f_param_(\d)(?:\+(\d))?\]",
        lambda m: (
            f"shr.b64 %in, ${int(m[4]) + 1}, {8 * int(m[5] or 0)}; "
            + (f"mov.b{int(m[2]) * (m[3].count(',') + 1)}" if "{" in m[3] else f"mov.{m[1]}{m[2]}")
            + f" {m[3]}, %in"
        ),
        body,
    )
    callee = 'asm "{}", "=l,l,l,l"'.format(body.replace("\n", r"\0A").replace('"', ""))
    return simulated("", inputs, callee, models.simulated_chip(Target("cuda", 90, 32)))


def intrinsic(name, arguments="T %a, T %b", result="T"):
    return f"%r = call {result} @llvm.{name}({arguments})"


def integer_cases(type):
    suffix = re.sub(r"<(\d+) x (\w+)>", r"v\1\2", type)
    flag = re.sub(r"i\d+", "i1", type)
    number = "splat ({} {{}})".format(type.strip(">").split()[-1]) if "<" in type else "{}"
    for opcode in ("add", "sub", "mul", "and", "or", "xor"):
        yield f"%r = {opcode} T %a, %b", None
    for opcode in ("shl", "lshr", "ashr"):
        yield f"%s = and T %b, {number.format(3)}; %r = {opcode} T %a, %s", None
    for opcode in ("udiv", "urem", "sdiv", "srem"):
        yield (
            f"%e = and T %b, {number.format(-4)}; %d = or T %e, {number.format(1)}; %r = {opcode} T %a, %d",
            None,
        )
    for predicate in ("eq", "ult", "uge", "sgt", "sle"):
        yield f"%p = icmp {predicate} T %a, %b; %r = select {flag} %p, T %a, T %c", None
    for name in ("smax", "umin", "sadd.sat", "usub.sat"):
        yield intrinsic(f"{name}.{suffix}"), None
    for name in ("abs", "ctlz", "cttz"):
        yield intrinsic(f"{name}.{suffix}", "T %a, i1 false"), None
    for name in ("ctpop", "bitreverse"):
        yield intrinsic(f"{name}.{suffix}", "T %a"), None
    for name in ("fshl", "fshr"):
        yield intrinsic(f"{name}.{suffix}", "T %a, T %b, T %c"), None


def float_cases(type):
    suffix, other = f"f{FLOAT_BITS[type]}", "double" if type == "float" else "float"
    for opcode in ("fadd", "fsub", "fmul", "fdiv"):
        yield f"%r = {opcode} T %a, %b", None
    for predicate in ("oeq", "one", "olt", "oge", "ord", "ueq", "une", "ule", "ugt", "uno"):
        yield f"%r = fcmp {predicate} T %a, %b", "i1"
    for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "rint", "round"):
        yield intrinsic(f"{name}.{suffix}", "T %a"), None
    for name in ("copysign", "minimum", "maximum", "minimumnum", "maximumnum"):
        yield intrinsic(f"{name}.{suffix}"), None
    yield intrinsic(f"fma.{suffix}", "T %a, T %b, T %c"), None
    yield f"%p = fmul T %a, %b; %n.p = fneg T %p; {intrinsic(f'fma.{suffix}', 'T %a, T %b, T %n.p')}", None
    yield f"%r = {'fpext' if type == 'float' else 'fptrunc'} T %a to {other}", other
    for classes in (3, 0x90, 0x204, 0x28):
        yield intrinsic(f"is.fpclass.{suffix}", f"T %a, i32 {classes}", "i1"), "i1"
    for sign, result in (("s", "i32"), ("u", "i32"), ("s", "i64"), ("u", "i8")):
        yield intrinsic(f"fpto{sign}i.sat.{result}.{suffix}", "T %a", result), result


WIDE = "%x = {0} T %a to i128; %y = {0} T %b to i128; %p = mul i128 %x, %y; %h = ashr i128 %p, 64; "
MIXED = [
    *[("i64", WIDE.format(extend) + "%r = trunc i128 %h to T", None) for extend in ("sext", "zext")],
    *[
        (t, f"%r = {s}itofp T %a to {f}", f)
        for t in ("i1", "i16", "i64")
        for s in "su"
        for f in ("float", "double")
    ],
    ("i32", intrinsic("bswap.i32", "T %a"), None),
    ("i32", "%s = shl T %a, 7; %r = ashr T %s, 20", None),
    ("i32", "%s = lshr T %a, 7; %r = and T %s, 511", None),
    ("i32", "%x = sext T %a to i64; %y = sext T %b to i64; %r = mul i64 %x, %y", "i64"),
    ("i32", "%r = sdiv T %a, 7", None),
    (
        "i32",
        "%s = call {T, i1} @llvm.smul.with.overflow.i32(T %a, T %b); %r = extractvalue {T, i1} %s, 1",
        "i1",
    ),
    ("i16", intrinsic("scmp.i8.i16", result="i8"), "i8"),
    ("i1", "%s = add T %a, %b; %r = sext T %s to i16", "i16"),
    ("<4 x i8>", "%r = shufflevector T %a, T %b, <4 x i32> <i32 6, i32 0, i32 3, i32 5>", None),
    ("<4 x i8>", "%p = icmp slt T %a, %b; %r = bitcast <4 x i1> %p to i4", "i4"),
    ("<4 x i8>", "%e = extractelement T %b, i32 2; %r = insertelement T %a, i8 %e, i64 1", None),
    ("<4 x i16>", intrinsic("vector.reduce.smax.v4i16", "T %a", "i16"), "i16"),
    ("<4 x i16>", intrinsic("vector.reduce.add.v4i16", "T %a", "i16"), "i16"),
    ("<2 x float>", "%p = fcmp olt T %a, %b; %r = select <2 x i1> %p, T %c, T splat (float 1.5)", None),
]
CASES = [
    *[(t, *case) for t in ("i8", "i24", "i32", "i64", "<2 x i16>") for case in integer_cases(t)],
    *[(t, *case) for t in ("float", "double") for case in float_cases(t)],
    *MIXED,
]


@pytest.mark.parametrize("run", [simulated, simulated_as_ptx])
@pytest.mark.parametrize(("type", "body", "result"), CASES)
def test_an_instruction_gives_the_bits_that_the_processor_does(run, type, body, result):
    text, inputs = function(type, body, result), operands(type)
    np.testing.assert_array_equal(run(text, inputs), on_processor(text, inputs))


def test_memory_holds_structs_and_tables_as_the_processor_does():
    body = """
        %at = alloca { i8, [4 x i16], <2 x i32> };
        store { i8, [4 x i16], <2 x i32> } zeroinitializer, ptr %at;
        %i = and T %a, 3; %j = and T %b, 3; %short = trunc T %c to i16;
        %field = getelementptr { i8, [4 x i16], <2 x i32> }, ptr %at, i32 0, i32 1, T %i;
        store i16 %short, ptr %field;
        %entry = getelementptr [4 x i32], ptr @table, T 0, T %j; %end = getelementptr i8, ptr %at, T 12;
        call void @llvm.memcpy.p0.p0.i64(ptr %end, ptr %entry, T 4, i1 false);
        %low = getelementptr i8, ptr %at, T 2; %x = load T, ptr %low, align 2; %y = load i32, ptr %end;
        %v = bitcast T %x to <4 x i16>; %w = trunc i32 %y to i16;
        %u = insertelement <4 x i16> %v, i16 %w, T %j;
        %r = bitcast <4 x i16> %u to T"""
    text = "@table = internal constant [4 x i32] [i32 -1, i32 20, i32 300, i32 4000]\n" + function(
        "i64", body
    )
    np.testing.assert_array_equal(simulated(text, operands("i64")), on_processor(text, operands("i64")))


def maze(seed, size=9):
    """Blocks that branch at random, forwards and backwards, until a thread's fuel is spent."""
    rng = random.Random(seed)
    exits = {i: rng.sample(range(max(i - 3, 0), size), 3) for i in range(size)}
    lines = ["define i64 @f(i64 %a, i64 %b, i64 %c) {", "entry:", "%fuel = and i64 %c, 31", "br label %b0"]
    for i in range(size):
        sources = [j for j in range(size) if i in exits[j]]
        if not sources and i:
            sources, exits[i] = [i], [i, *exits[i]]
        lines.append(f"b{i}:")
        # `x` and `y` change places at every step, which needs all phis to read before any writes.
        for name, first, carried in (("x", "%a", "%y"), ("y", "%b", "%z"), ("n", "%fuel", "%m")):
            incoming = [f"[{carried}{j}, %go{j}]" for j in sources] + [f"[{first}, %entry]"] * (i == 0)
            lines.append(f"%{name}{i} = phi i64 {', '.join(incoming)}")
        cases = "\n".join(f"i64 {k}, label %b{j}" for k, j in enumerate(exits[i][1:]))
        lines += [
            f"%w{i} = mul i64 %x{i}, {rng.getrandbits(62) | 1}",
            f"%z{i} = add i64 %w{i}, {i + 1}",
            f"%m{i} = sub i64 %n{i}, 1",
            f"%spent{i} = icmp eq i64 %n{i}, 0",
            f"br i1 %spent{i}, label %out{i}, label %go{i}",
            f"out{i}:\nret i64 %z{i}",
            f"go{i}:\n%way{i} = lshr i64 %z{i}, 62",
            f"switch i64 %way{i}, label %b{exits[i][0]} [\n{cases}\n]",
        ]
    return "\n".join([*lines, "}"])


@pytest.mark.parametrize("run", [simulated, simulated_as_ptx])
@pytest.mark.parametrize("seed", range(12))
def test_threads_that_diverge_each_follow_their_own_path(run, seed):
    text, inputs = maze(seed), operands("i64")
    np.testing.assert_array_equal(run(text, inputs), on_processor(text, inputs))
