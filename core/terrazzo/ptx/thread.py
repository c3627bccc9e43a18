"""The state of a PTX thread, with a tile for each register and an element for each thread."""

from __future__ import annotations

from terrazzo.ir import Builder, DType, Expr, Shape, Value, ops
from terrazzo.ir.numerics import Number as Scalar
from terrazzo.ir.types import f32, f64, i1, u32, u64
from terrazzo.ptx.syntax import Name, Number, Operand, PTXError
from terrazzo.ptx.words import bits_of, from_bits, unsigned

#: The flag of `add.cc` and its like, under a name that no text can spell.
CARRY = Name("#carry")

_PER_THREAD = ("%tid", "%ntid", "%laneid", "%warpid", "%nwarpid", "%lanemask")
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo", "%clock_hi", "%globaltimer_hi")
DEPENDS_ON_LAYOUT = "depends on how elements are laid out over a GPU's threads"


class Thread:
    def __init__(self, b: Builder, shape: Shape, has_clock: bool) -> None:
        self.b = b
        self.shape = shape
        self.has_clock = has_clock
        #: The bits in each register.
        self.registers: dict[str, Expr] = {}
        #: The names that stand for numbers. The sink `_` may fill the unused parts of a vector.
        self.immediates = {"WARP_SZ": Number(32), "_": Number(0)}
        #: The operands that share the register of a result.
        self.tied: dict[str, str] = {}
        #: The threads that run the current instruction.
        self.active = self.constant(True, i1)
        self.declare(CARRY.text, 1)

    def constant(self, number: Scalar, dtype: DType) -> Expr:
        return Expr(self.b, self.b.const(number, dtype))

    def tile(self, x: Expr) -> Value:
        """`x`, with an element for each thread."""
        return self.b.broadcast(x.value, self.shape)

    def declare(self, name: str, bits: int) -> None:
        """A register holds zero until it is written. PTX leaves that value open."""
        self.registers[name] = self.constant(0, unsigned(bits))

    def read(self, operand: Operand, dtype: DType, may_be_wider: bool = False) -> Expr:
        if isinstance(operand, Name):
            operand = self.immediates.get(operand.text, operand)
        if isinstance(operand, Number):
            return self._number(operand, dtype)
        if isinstance(operand, Name) and (special := self._special(operand.text)) is not None:
            return from_bits(bits_of(special), dtype)
        value = from_bits(self.registers[self._register(operand, dtype, may_be_wider)], dtype)
        if isinstance(operand, Name) and operand.negated:
            if dtype is not i1:
                raise PTXError("only a predicate can be negated with `!`")
            return ~value
        return value

    def write(self, operand: Operand, value: Expr, may_be_wider: bool = False) -> None:
        """A register that is wider than the value is filled with the sign of a signed one, or with zeros."""
        if operand == Name("_"):
            return
        name = self._register(operand, value.dtype, may_be_wider)
        old = self.registers[name]
        new = (value if value.dtype.is_signed else bits_of(value)).cast(old.dtype)
        self.registers[name] = self.active.where(new, old)

    def _register(self, operand: Operand, dtype: DType, may_be_wider: bool) -> str:
        if not isinstance(operand, Name):
            raise PTXError("an operand has the wrong form; a register is needed")
        name, written = self.tied.get(operand.text, operand.text), operand.written
        if name not in self.registers:
            raise PTXError(f"`{written}` is not declared, and is no special register that every target has")
        bits = self.registers[name].dtype.bits
        if bits != dtype.bits and not (may_be_wider and bits > dtype.bits):
            raise PTXError(f"`{written}` has {bits} bits, but {dtype.bits} are needed")
        return name

    def _number(self, number: Number, dtype: DType) -> Expr:
        value, encoding = number
        if 8 * len(encoding) == dtype.bits:
            return self.constant(int.from_bytes(encoding, "little"), unsigned(dtype.bits)).bitcast(dtype)
        if isinstance(value, int):
            if dtype.is_float and value:
                raise PTXError(f"{value} is an integer, but a float is needed, such as 1.0 or 0f3F800000")
            return self.constant(value, dtype)
        if not dtype.is_float and dtype.bits < 32:
            raise PTXError(f"{value} is a float, but an integer is needed")
        return self.constant(value, dtype if dtype.is_float else f32 if dtype.bits == 32 else f64).bitcast(
            dtype
        )

    def _special(self, name: str) -> Expr | None:
        if name.startswith(_PER_THREAD) and name not in self.registers:
            raise PTXError(f"`{name}` {DEPENDS_ON_LAYOUT}")
        stem, _, axis = name.partition(".")
        if stem in ("%ctaid", "%nctaid") and axis in ("x", "y", "z"):
            kind = ops.program_id if stem == "%ctaid" else ops.num_programs
            return Expr(self.b, self.b.emit(kind, axis="xyz".index(axis)))
        if name in ("%smid", "%nsmid"):
            # Programs may share a multiprocessor, so any device can count as having one.
            return self.constant(name == "%nsmid", u32)
        if name in _CLOCKS:
            if not self.has_clock:
                raise PTXError(f"this target has no clock for `{name}` that all its threads agree on")
            return Expr(self.b, self.b.emit(ops.clock)).bitcast(u64) >> 32 * name.endswith("_hi")
        return None
