"""Vector memory accesses, and the arithmetic that a CPU does better in its own way."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from terrazzo.codegen.llvm import ArithmeticWriter, Reg, Variable, constant, constants, type_name, type_suffix
from terrazzo.ir import DType, ops
from terrazzo.ir.types import bf16, f32, f64, i1, i16, i32, i64, integer, pointer_to, u8, u64

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.products import PackedProduct

TRUE = constant(True, i1)
_CURRENT_ROUNDING = 4


@functools.lru_cache(maxsize=1024)
def index(number: int) -> Reg:
    return constant(number, i64)


class VectorWriter(ArithmeticWriter):
    """A mask here is an i1 vector or scalar, and may be a constant. Masked lanes touch no memory."""

    def __init__(self, chip: Chip, contract: bool) -> None:
        super().__init__(contract)
        self.chip = chip
        self._sums: dict[Reg, tuple[Reg, int]] = {}

    def native_lanes(self, dtype: DType) -> int:
        return self.chip.vector_bytes // dtype.bytes

    def row_lanes(self, size: int) -> int:
        """The lanes of the shortest step along a row, whatever its type."""
        return min(self.native_lanes(f32), 1 << size.bit_length() - 1)

    def plus(self, first: Reg, number: int) -> Reg:
        """A sum that `terms` can take apart again, so that addresses differ only in a constant."""
        self._sums[total := self.op(ops.add, first, number)] = first, number
        return total

    def terms(self, total: Reg) -> tuple[Reg, int]:
        return self._sums.get(total, (total, 0))

    def ramp(self, first: Reg, step: int, lanes: int) -> Reg:
        """`first`, `first + step`, and so on."""
        if not step or lanes == 1:
            return first
        return self.op(ops.add, first, constants([lane * step for lane in range(lanes)], first.dtype))

    def below(self, first: Reg, stop: Reg, lanes: int) -> Reg:
        """Which of the indices from `first` are below `stop`."""
        return self.op(
            ops.lt, self.ramp(constant(0, i32), 1, lanes), self.cast(self.op(ops.sub, stop, first), i32)
        )

    def halves(self, vector: Reg) -> list[Reg]:
        half = vector.lanes // 2
        return [self.shuffle(vector, range(start, start + half)) for start in (0, half)]

    def both(self, *conditions: Reg) -> Reg:
        result = TRUE
        for condition in conditions:
            result = self.op(ops.and_, result, condition)
        return result

    def greatest(self, numbers: Iterable[Reg]) -> Reg:
        return functools.reduce(functools.partial(self.op, ops.maximum), numbers)

    def offset(self, pointer: Reg, elements: Reg | int) -> Reg:
        elements = index(elements) if isinstance(elements, int) else elements
        return pointer if elements.known == 0 else self.op(ops.addptr, pointer, elements)

    def advance(self, first: Reg, distance: Reg) -> Reg:
        """A pointer or an integer, by an i64."""
        if first.dtype.is_pointer:
            return self.offset(first, distance)
        return self.op(ops.add, first, self.cast(distance, first.dtype))

    def prefetch(self, pointer: Reg, level: int) -> None:
        """For reading, into the cache of that level."""
        self.call_void("llvm.prefetch.p0", pointer, *(constant(number, i32) for number in (0, 4 - level, 1)))

    def load(self, pointer: Reg, lanes: int = 1, volatile: bool = False) -> Reg:
        dtype = _pointee(pointer)
        return self.emit(
            dtype, lanes, f"load {'volatile ' * volatile}{type_name(dtype, lanes)}, {pointer}, align 1"
        )

    def store(self, pointer: Reg, value: Reg) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    def load_row(self, pointer: Reg, lanes: int, mask: Reg, other: Reg, volatile: bool = False) -> Reg:
        """Consecutive elements."""
        if mask.known:
            return self.load(pointer, lanes, volatile)
        if mask.lanes > 1 and self.has_masked_access(other.dtype) and not volatile:
            name = f"llvm.masked.load.{type_suffix(other.dtype, lanes)}.p0"
            return self.call(name, other.dtype, lanes, pointer, mask, self.splat(other, lanes))
        result = self.variable(other.dtype, lanes, other)
        with self.when(self.all_of(mask)) as otherwise:
            result.set(self.load(pointer, lanes, volatile))
            if mask.lanes > 1:
                otherwise()
                with self.each_lane(mask) as lane:
                    self.store(
                        self.offset(result.address, lane), self.load(self.offset(pointer, lane), 1, volatile)
                    )
        return result.get()

    def store_row(self, pointer: Reg, value: Reg, mask: Reg) -> None:
        if mask.known:
            self.store(pointer, value)
            return
        # Even where there is a masked store, it is slow enough to be worth the test.
        with self.when(self.all_of(mask)) as otherwise:
            self.store(pointer, value)
            if mask.lanes == 1:
                return
            otherwise()
            if self.has_masked_access(value.dtype):
                # With a constant mask of one lane, LLVM 22 drops a truncation and stores too much (#179489).
                mask = mask if value.dtype in (f32, f64) else self._opaque(mask)
                self.call_void(
                    f"llvm.masked.store.{type_suffix(value.dtype, value.lanes)}.p0", value, pointer, mask
                )
            else:
                values = self.spill(value)
                with self.each_lane(mask) as lane:
                    self.store(self.offset(pointer, lane), self.pick(values, lane))

    def _opaque(self, mask: Reg) -> Reg:
        word = self.emit(u64, 1, f'call i64 asm "", "=r,0"({self._as_word(mask)}) nounwind memory(none)')
        bits = word if mask.lanes == 64 else self.emit(u64, 1, f"trunc {word} to i{mask.lanes}")
        return self.emit(i1, mask.lanes, f"bitcast i{mask.lanes} {bits.ref} to {mask.type}")

    def _as_word(self, mask: Reg) -> Reg:
        bits = self.emit(u64, 1, f"bitcast {mask} to i{mask.lanes}")
        return bits if mask.lanes == 64 else self.emit(u64, 1, f"zext i{mask.lanes} {bits.ref} to i64")

    def load_spaced(self, pointer: Reg, lanes: int, step: int) -> Reg:
        """Elements `step` apart, which is -1 or 2, reading nothing beyond the first and the last."""
        if step < 0:
            return self.shuffle(self.load(self.offset(pointer, 1 - lanes), lanes), range(lanes)[::-1])
        low, high = (self.load(self.offset(pointer, start), lanes) for start in (0, lanes - 1))
        return self.shuffle(low, [2 * lane + (2 * lane >= lanes) for lane in range(lanes)], high)

    def load_strided(self, pointer: Reg, lanes: int, step: Reg) -> Reg:
        """Lane by lane, which is faster than a gather where the addresses are so easy to tell."""
        result = self.spill(vector := self.splat(self.load(pointer), lanes))
        with self.when(self.op(ops.xor, self.op(ops.eq, step, 0), True)):
            for lane in range(1, lanes):
                element = self.load(pointer := self.offset(pointer, step))
                vector = self.emit(vector.dtype, lanes, f"insertelement {vector}, {element}, i32 {lane}")
            result.set(vector)
        return result.get()

    def load_masked_spaced(self, pointer: Reg, step: int, mask: Reg, other: Reg) -> Reg:
        """Elements a few apart, as rows in which the gaps are masked out. `mask` is a vector."""
        lanes, dtype, result = mask.lanes, other.dtype, self.splat(other, mask.lanes)
        for start in range(0, step * lanes, lanes):
            owners = [at // step if at % step == 0 else lanes for at in range(start, start + lanes)]
            live = self.shuffle(mask, owners, constant(False, i1, lanes))
            row = self.load_row(self.offset(pointer, start), lanes, live, constant(0, dtype))
            picks = [lanes + lane * step - start if lane in owners else lane for lane in range(lanes)]
            result = self.shuffle(result, picks, row)
        return self.op(ops.select, mask, result, other)

    def has_scatter(self, dtype: DType) -> bool:
        """And a gather. Otherwise LLVM writes them out lane by lane."""
        return "avx512f" in self.chip.features and dtype.bits >= 32

    def gather(self, pointers: Reg, mask: Reg, other: Reg) -> Reg:
        dtype, lanes = other.dtype, pointers.lanes
        if mask.known is False:
            return other
        name = f"llvm.masked.gather.{type_suffix(dtype, lanes)}.v{lanes}p0"
        loaded = self.call(name, dtype, lanes, *self._unbranched(pointers, mask), constant(0, dtype, lanes))
        return self.op(ops.select, mask, loaded, other)

    def scatter(self, pointers: Reg, value: Reg, mask: Reg) -> None:
        if mask.known is not False:
            name = f"llvm.masked.scatter.{type_suffix(value.dtype, pointers.lanes)}.v{pointers.lanes}p0"
            self.call_void(name, self.splat(value, pointers.lanes), *self._unbranched(pointers, mask))

    def _unbranched(self, pointers: Reg, mask: Reg) -> tuple[Reg, Reg]:
        """With no instruction, a mask would cost a branch in each lane. So masked lanes use the stack."""
        dtype = _pointee(pointers)
        if not (mask.known or self.has_scatter(dtype)):
            spare = self.variable(dtype, initial=constant(0, dtype)).address
            pointers, mask = self.op(ops.select, mask, pointers, spare), TRUE
        return pointers, self.splat(mask, pointers.lanes)

    def gather_compactly(self, pointers: Reg, mask: Reg, other: Reg, volatile: bool = False) -> Reg:
        """`gather` as a loop, for where it seldom runs."""
        result, addresses = self.variable(other.dtype, pointers.lanes, other), self.spill(pointers)
        with self.each_lane(self.splat(mask, pointers.lanes)) as lane:
            self.store(self.offset(result.address, lane), self.load(self.pick(addresses, lane), 1, volatile))
        return result.get()

    def scatter_compactly(self, pointers: Reg, value: Reg, mask: Reg) -> None:
        addresses, values = self.spill(pointers), self.spill(self.splat(value, pointers.lanes))
        with self.each_lane(self.splat(mask, pointers.lanes)) as lane:
            self.store(self.pick(addresses, lane), self.pick(values, lane))

    def spill(self, vector: Reg) -> Variable:
        """Put a vector on the stack, for `pick`."""
        return self.variable(vector.dtype, vector.lanes, vector)

    def pick(self, spilled: Variable, lane: Reg) -> Reg:
        if spilled.lanes == 1 or spilled.dtype is i1:
            return self.lane(spilled.get(), lane)
        return self.load(self.offset(spilled.address, lane))

    @contextlib.contextmanager
    def each_lane(self, mask: Reg) -> Iterator[Reg]:
        """Write a loop over the numbers of the lanes that are set."""
        if mask.lanes == 1:
            with self.when(mask):
                yield index(0)
            return
        left = self.variable(u64, initial=self._as_word(mask))
        with self.repeat(lambda: self.op(ops.ne, left.get(), 0)):
            current = left.get()
            yield self.cast(self.intrinsic("cttz", current, TRUE), i64)
            left.set(self.op(ops.and_, current, self.op(ops.sub, current, 1)))

    def has_masked_access(self, dtype: DType) -> bool:
        return 0 < self.chip.masked_bits <= dtype.bits

    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        if total.dtype.is_float:
            return self.intrinsic("fmuladd", left, right, total)
        return self.op(ops.add, total, self.op(ops.mul, left, right))

    def multiply_packed(self, product: PackedProduct, left: Reg, right: Reg, total: Reg) -> Reg:
        """`left` and `right` are vectors of i32, each lane of which holds several factors."""
        part = "bfloat" if product.left is bf16 else type_name(product.left)
        type = f"<{product.terms * total.lanes} x {part}>"
        operands = [(type, self.emit(i32, 1, f"bitcast {reg} to {type}").ref) for reg in (left, right)]
        operands = [(total.type, total.ref)] * product.accumulates + operands
        name = f"llvm.{product.intrinsics[4 * total.lanes]}"
        function = self.declare(name, total.type, [type for type, _ in operands])
        call = f"call {total.type} {function}({', '.join(map(' '.join, operands))})"
        result = self.emit(total.dtype, total.lanes, call)
        return result if product.accumulates else self.op(ops.add, total, result)

    def divide_integers(self, name: str, lhs: Reg, rhs: Reg) -> Reg:
        """No CPU divides integer vectors, so they go through f64. An unknown `rhs` may be a scalar."""
        multiplies = rhs.known is not None and (lhs.dtype.bits < 64 or int(rhs.known).bit_count() == 1)
        if lhs.lanes == 1 or multiplies:
            return super().divide_integers(name, lhs, rhs)
        # The excess outweighs the roundings, and is too small to reach the next integer from a 32-bit ratio.
        reciprocal = self.instruction("fdiv", constant(1 + 2.0**-40, f64, rhs.lanes), self.cast(rhs, f64))
        if lhs.dtype.bits < 64:
            quotient = self._quotient(lhs, reciprocal)
        else:
            result = self.variable(lhs.dtype, lhs.lanes)
            is_small = self.all_of(self.op(ops.lt, self.cast(lhs, u64), 1 << 31))
            with self.when(is_small, likely=True) as otherwise:
                result.set(self.cast(self._quotient(self.cast(lhs, i32), reciprocal), lhs.dtype))
                otherwise()
                dividends, divisors = self.spill(lhs), self.spill(rhs)
                with self.count(0, lhs.lanes) as lane:
                    each = self.divide_integers("div", self.pick(dividends, lane), self.pick(divisors, lane))
                    self.store(self.offset(result.address, lane), each)
            quotient = result.get()
        return quotient if name == "div" else self.op(ops.sub, lhs, self.op(ops.mul, quotient, rhs))

    def divide_all_by(self, dividends: Reg, divisor: Reg) -> tuple[Reg, Reg]:
        """The quotients and the remainders of integers. The divisors that could trap are mended just once."""
        negates = self.op(ops.eq, divisor, -1) if divisor.dtype.is_signed else constant(False, i1)
        safe = self.op(ops.select, self.op(ops.or_, negates, self.op(ops.eq, divisor, 0)), 1, divisor)
        quotients = self.divide_integers("div", dividends, safe)
        signed = self.op(ops.select, negates, self.op(ops.sub, 0, quotients), quotients)
        return signed, self.op(ops.sub, dividends, self.op(ops.mul, quotients, safe))

    def _quotient(self, dividend: Reg, reciprocal: Reg) -> Reg:
        ratio = self.instruction("fmul", self.cast(dividend, f64), self.splat(reciprocal, dividend.lanes))
        return self.convert("fptosi" if dividend.dtype.is_signed else "fptoui", ratio, dividend.dtype)

    def _op_upper_half(self, word: Reg) -> Reg:
        """As a shuffle, which takes two registers at once. LLVM would shift and truncate each."""
        halves = self.emit(bf16, 2 * word.lanes, f"bitcast {word} to {type_name(bf16, 2 * word.lanes)}")
        return self.shuffle(halves, range(1, halves.lanes, 2))

    def _op_pair(self, first: Reg, second: Reg) -> Reg:
        lanes, dtype = first.lanes, integer(2 * first.dtype.bits, signed=False)
        first, second = (self.splat(each, 2) if lanes == 1 else each for each in (first, second))
        both = self.shuffle(first, [lane // 2 + lane % 2 * first.lanes for lane in range(2 * lanes)], second)
        return self.emit(dtype, lanes, f"bitcast {both} to {type_name(dtype, lanes)}")

    def _op_ldexp(self, x: Reg, exponent: Reg) -> Reg:
        """LLVM has a name for it only on one register."""
        if x.lanes > (native := self.native_lanes(f32)):
            low, high = map(self._op_ldexp, self.halves(x), self.halves(exponent))
            return self.shuffle(low, range(x.lanes), high)
        picks = [lane % x.lanes for lane in range(native)]
        whole = (self.splat(y, native) if y.lanes == 1 else self.shuffle(y, picks) for y in (x, exponent))
        rest = constant(0, f32, native), constant(-1, i16), constant(_CURRENT_ROUNDING, i32)
        scaled = self.call("llvm.x86.avx512.mask.scalef.ps.512", f32, native, *whole, *rest)
        return self.shuffle(scaled, range(x.lanes))

    def extremum(self, name: str, lhs: Reg, rhs: Reg, propagate_nan: bool) -> Reg:
        """LLVM's own propagation of NaN also orders zeros, which takes x86 twice the instructions."""
        if not (propagate_nan and lhs.dtype.is_float and self.chip.machine == "x86_64"):
            return super().extremum(name, lhs, rhs, propagate_nan)
        rhs_wins = self.op(ops.lt, rhs, lhs) if name == "min" else self.op(ops.lt, lhs, rhs)
        if rhs.known is None or rhs.known != rhs.known:
            rhs_wins = self.op(ops.or_, rhs_wins, self.op(ops.ne, rhs, rhs))
        return self.op(ops.select, rhs_wins, rhs, lhs)


def get_all(variables: Iterable[Variable]) -> list[Reg]:
    return [variable.get() for variable in variables]


def set_all(variables: Iterable[Variable], values: Iterable[Reg]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


def _pointee(pointer: Reg) -> DType:
    assert pointer.dtype.pointee is not None
    return pointer.dtype.pointee


def as_pointer_to(pointer: Reg, dtype: DType) -> Reg:
    """The same address with another element type. Bools are bytes."""
    return pointer._replace(dtype=pointer_to(u8 if dtype is i1 else dtype))
