import random
import re

import pytest
from terrazzo import ir
from terrazzo.errors import IRError, Span
from terrazzo.ir import Block, Builder, Function, Parameter, Type, ops, types
from terrazzo.passes import copy_function

SAMPLE = """\
version 2
kernel sample(%x: *f32 with(divisibility=16), %n: i32, %0: **u8 with(name="n")) with(unroll=(2,)) {
  %1: i32 = const(value=-1, dtype=i32) @1
  %2: f32 = const(value=-inf, dtype=f32) @0
  %3: i1 = lt(%1, %n)
  %4: f32 = for(%n, %1, %1, %2, hints=(("num_stages", 3),)) @1 (%5: i32, %6: f32) {
    %7: *f32 = addptr(%x, %5)
    %8: f32 = load(%7, %2, %3, volatile=True)
    %9: f32 = maximum(%6, %8)
    yield %9
  }
  %10: f32[2, 3] = broadcast(%4, shape=(2, 3))
  %11: f32[2] = reduce(%10, axis=1) (%12: f32, %13: f32) {
    yield %13
  }
  if(%3) {
    print(%11, prefix=" max: ")
  } {
  }
}
span @0 = "a b.py":3:4:9 in sample
span @1 = "lib.py":10:0:1 in "<lambda>" from @0
"""

HOSTILE = [
    '"',
    "\\",
    "'",
    "a\nb\r\t",
    "%d {x} # @1",
    "é😀\u2028\x00\x85",
    "\ud83d\ude00",
    "",
    "nan",
    "inf",
    "span",
    "yield",
]


@ir.define(lambda op: op.operands[0].type, name="test.tagged")
def tagged(value, *, tag=None):
    return value


def function_of(fill, names=("x",)):
    b = Builder(Block([Type(types.i32)] * len(names)))
    fill(b, *b.block.args)
    return Function("f", [Parameter(name) for name in names], b.block)


def round_trip(function):
    text = ir.to_text(function)
    parsed = ir.parse(text.encode().decode())
    assert ir.to_text(parsed) == text
    ir.verify(parsed)
    return parsed


def test_the_stored_sample_reads_and_prints_the_same():
    function = ir.parse(SAMPLE)
    assert ir.to_text(round_trip(function)) == SAMPLE
    assert function.parameters == [Parameter("x", 16), Parameter("n"), Parameter("n")]
    assert function.body.ops[0].span == Span(
        "lib.py", 10, 0, 1, "<lambda>", Span("a b.py", 3, 4, 9, "sample")
    )
    assert "@" not in ir.to_text(function, spans=False)


def test_layout_comments_and_result_types_are_free():
    function = ir.parse("version 1 kernel k(%a: i32) { # why\r\n %sum = add(%a, %a) }")
    assert ir.to_text(function).splitlines()[2] == "  %0: i32 = add(%a, %a)"


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_text_stays_text(text):
    def fill(b, x, y):
        b.span = Span(text, 1, function=text)
        b.create(ops.print_, [x, y], prefix=text)

    function = function_of(fill, [text, text])
    function.name, function.attrs = text, {text: text}
    parsed = round_trip(function)
    assert (parsed.name, parsed.attrs, parsed.parameters) == (text, {text: text}, function.parameters)
    assert (parsed.body.ops[0].attrs["prefix"], parsed.body.ops[0].span) == (
        text,
        Span(text, 1, function=text),
    )


@pytest.mark.parametrize(
    "tag",
    [
        *(None, True, 0, -(2**70), 1.0, -0.0, 1e-320, 1.5e300, float("nan"), (), (1,), ((), ("a", 2.5))),
        *(
            types.bf16,
            types.pointer_to(types.f8e5),
            Type(types.i1),
            Type(types.u8, (3, 1)),
            [1, {"k": [None]}],
        ),
    ],
    ids=repr,
)
def test_attributes_of_a_plugin_op(tag):
    function = function_of(lambda b, x: b.block.ops.append(ir.Op(tagged, (x,), {"tag": tag})))
    parsed = round_trip(function).body.ops[0].attrs["tag"]
    assert (type(parsed), repr(parsed)) == (type(tag), repr(tag))


def test_a_python_object_prints_but_does_not_parse():
    text = ir.to_text(function_of(lambda b, x: b.create(ops.host_call, [x], function=print)))
    with pytest.raises(IRError, match=r"line 3 .*Python object"):
        ir.parse(text)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("version 2", "version 3", 1, "version 3"),
        ("divisibility=16", "colour=16", 2, "colour"),
        ("divisibility=16", "divisibility=0", 2, "positive"),
        ("%n: i32", "%n: i32[4]", 2, "scalar"),
        ("%n: i32", "%n: i33", 2, "expected a type"),
        ("value=-1,", "value=4294967296,", 3, "not a value of i32"),
        ("value=-1,", 'value="1",', 3, "attribute value"),
        ("lt(", "less(", 5, "no op 'less'"),
        ("lt(%1, %n)", "lt(%1, %2)", 5, "operands of one type"),
        ("%3: i1", "%3: i8", 5, "is i1, not i8"),
        ("%3: i1", "%2: i1", 5, "defined already"),
        ("%3: i1 =", "", 5, "1 results, not 0"),
        ("yield %9", "yield %5", 6, "needs a region"),
        ("broadcast(%4", "broadcast(%9", 12, "in scope"),
        ("axis=1", "axis=1.0", 13, "attribute axis"),
        ("axis=1", "axis=1, axis=1", 13, "twice"),
        ("axis=1", "axes=1", 13, "takes the attributes"),
        ('" max: "', '" max: ', 17, "attribute's value"),
        ('" max: "', r'"\xZZ"', 17, "expected a string"),
        ('" max: "', "(" * 5000, 17, "too deeply"),
        ("from @0", "from @1", 22, "span that is defined"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_reported_with_its_line(old, new, line, message):
    with pytest.raises(IRError, match=rf"line {line} of the IR: .*{re.escape(message)}"):
        ir.parse(SAMPLE.replace(old, new, 1))


def test_damaged_text_is_valid_or_refused():
    rng, pieces, refused = random.Random(0), re.findall(r"[\w%@*]+|\W", SAMPLE), 0
    for _ in range(1500):
        damaged, k = list(pieces), rng.randrange(len(pieces))
        damaged[k : k + rng.choice([0, 1, 1, 1, 2, 1000])] = rng.choices(pieces, k=rng.randrange(2))
        try:
            function = ir.parse("".join(damaged))
        except IRError as error:
            assert str(error).startswith("line ")
            refused += 1
        else:
            round_trip(function)
    assert 500 < refused < 1500


def test_a_pass_copies_an_op_whose_attribute_is_a_list():
    function = ir.parse("version 1 kernel f(%x: i32) { %y = test.tagged(%x, tag=[1, {2: 3}]) }")
    assert ir.to_text(copy_function(function)) == ir.to_text(function)


LIKE_A_DESCRIPTOR = (
    "kernel f(%n: i32, %d.base: *f32, %d.shape.0: i32, %d.stride.0: i64, %d.pads_with_nan: i1) {}"
)


def test_only_version_1_takes_names_for_structure():
    old, new = (ir.parse(f"version {version} {LIKE_A_DESCRIPTOR}") for version in (1, 2))
    assert round_trip(old).descriptors == [(1, 1)] and new.descriptors == []
    assert ir.parse("version 1 " + LIKE_A_DESCRIPTOR.replace("d.shape.0", "d.size")).descriptors == []


@pytest.mark.parametrize("part", ["base", "stride", "tail"])
def test_a_descriptor_must_be_whole(part):
    with pytest.raises(IRError, match="a descriptor's parts"):
        ir.parse(f'version 2 kernel f(%d: *f32 with(part="{part}")) {{}}')
