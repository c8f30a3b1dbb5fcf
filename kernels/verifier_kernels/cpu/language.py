"""What a CPU kernel is written in. Running its Python function once writes out its instructions.

Python's own loops and lists are unrolled, which is how a kernel holds a block of values in registers. Loops
and branches of the machine come from `Program`. Nothing is reordered or fused unless the kernel says so, so
a value's bits depend neither on the compiler nor on the thread that makes it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, TypeAlias

import torch
from llvmlite import ir

LANES = 16  # of 32 bits. LLVM splits such a vector in two where registers are narrower.
LOG2_E = math.log2(math.e)
INDEX, WORD, SHORT, FLOAT, DOUBLE = (*map(ir.IntType, (64, 32, 16)), ir.FloatType(), ir.DoubleType())
ELEMENTS = {
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
    torch.bfloat16: SHORT,
    torch.int8: ir.IntType(8),
    torch.int32: WORD,
    torch.int64: INDEX,
}

Operand: TypeAlias = "Value | float"


class _Bfloat(ir.HalfType):  # type: ignore[misc]
    """llvmlite has no name for it."""

    _instance_cache = None

    def __new__(cls) -> Any:
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


@dataclass(frozen=True, eq=False)
class Value:
    """A number, or a vector of them. A number that meets a vector is copied to each lane."""

    program: "Program"
    raw: Any

    @property
    def lanes(self) -> int:
        """0 for a number."""
        return int(getattr(self.raw.type, "count", 0))

    @property
    def element(self) -> Any:
        return self.raw.type.element if self.lanes else self.raw.type

    def _emit(self, instruction: str, *operands: Any) -> "Value":
        return Value(self.program, getattr(self.program.builder, instruction)(*operands))

    def _with(self, *others: Operand) -> list[Any]:
        """Itself and the others, all of one type."""
        values = [self, *(self.program.value(other, self.element) for other in others)]
        return [value.spread(max(one.lanes for one in values)).raw for value in values]

    def _binary(self, on_floats: str, on_integers: str, other: Operand) -> "Value":
        is_integer = isinstance(self.element, ir.IntType)
        return self._emit(on_integers if is_integer else on_floats, *self._with(other))

    def _compare(self, relation: str, other: Operand) -> "Value":
        is_integer = isinstance(self.element, ir.IntType)
        return self._emit("icmp_signed" if is_integer else "fcmp_ordered", relation, *self._with(other))

    __add__, __sub__ = partialmethod(_binary, "fadd", "add"), partialmethod(_binary, "fsub", "sub")
    __mul__, __truediv__ = partialmethod(_binary, "fmul", "mul"), partialmethod(_binary, "fdiv", "")
    __floordiv__, __mod__ = partialmethod(_binary, "", "sdiv"), partialmethod(_binary, "", "srem")
    __lshift__, __rshift__ = partialmethod(_binary, "", "shl"), partialmethod(_binary, "", "lshr")
    __and__, __or__ = partialmethod(_binary, "", "and_"), partialmethod(_binary, "", "or_")
    __lt__, __gt__ = partialmethod(_compare, "<"), partialmethod(_compare, ">")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known until it runs; use `Program.when` or `where`")

    def spread(self, lanes: int = LANES) -> "Value":
        if self.lanes == lanes:
            return self
        if isinstance(self.raw, ir.Constant):
            return Value(self.program, ir.VectorType(self.element, lanes)([self.raw] * lanes))
        first = self._emit("insert_element", ir.VectorType(self.element, 1)(None), self.raw, WORD(0))
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: "Value", places: Sequence[int]) -> "Value":
        """Places count its own lanes, and then the other's."""
        return self._emit("shuffle_vector", self.raw, other.raw, ir.VectorType(WORD, len(places))([*places]))

    def cast(self, instruction: str, element: Any, lanes: int | None = None) -> "Value":
        lanes = self.lanes if lanes is None else lanes
        return self._emit(instruction, self.raw, ir.VectorType(element, lanes) if lanes else element)

    def where(self, if_true: "Value", if_false: Operand) -> "Value":
        choices = if_true.spread(max(self.lanes, if_true.lanes))._with(if_false)
        return self._emit("select", self.raw, *choices)

    def at_least(self, other: Operand) -> "Value":
        """A NaN stays one."""
        return (self < other).where(self.program.value(other, self.element), self)

    def at_most(self, other: Operand) -> "Value":
        return (self > other).where(self.program.value(other, self.element), self)

    def any(self) -> "Value":
        return self.cast("bitcast", ir.IntType(self.lanes), 0).cast("zext", INDEX) > 0

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        return self.program.call("llvm.fma", *self._with(factor, addend))

    def sqrt(self) -> "Value":
        return self.program.call("llvm.sqrt", self.raw)

    def fold(self, combine: Callable[["Value", "Value"], "Value"] = lambda a, b: a + b) -> "Value":
        """Its lanes as one number, by halves."""
        if self.lanes == 1:
            return self._emit("extract_element", self.raw, WORD(0))
        half = self.lanes // 2
        return combine(*(self.shuffle(self, range(at, at + half)) for at in (0, half))).fold(combine)

    def to_bfloat16(self) -> "Value":
        """To the nearest, and to the even one on a tie. The result is the bits, as integers."""
        if self.program.has_bfloat16:
            return self.cast("fptrunc", _Bfloat()).cast("bitcast", SHORT)
        bits = self.cast("bitcast", WORD)
        rounded, is_number = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, self._compare("==", self)
        return is_number.where(rounded, 0x7FC0).cast("trunc", SHORT)

    def from_bfloat16(self) -> "Value":
        return (self.cast("zext", WORD) << 16).cast("bitcast", FLOAT)


@dataclass(frozen=True)
class Array:
    """A place in a tensor. Indexing moves it, as in torch. bfloat16 is read and written as float32."""

    program: "Program"
    address: Any
    element: Any
    strides: tuple[Operand, ...]

    def __getitem__(self, indices: "Operand | tuple[Operand, ...]") -> "Array":
        indices, program = indices if isinstance(indices, tuple) else (indices,), self.program
        address = self.address
        for index, stride in zip(indices, self.strides[: len(indices)], strict=True):
            offset = program.value(index, INDEX) * stride
            address = program.builder.gep(address, [offset.raw], source_etype=self.element)
        return Array(program, address, self.element, self.strides[len(indices) :])

    def every(self, stride: int) -> "Array":
        """One axis from here, of elements that lie so far apart."""
        return Array(self.program, self.address, self.element, (stride,))

    def read(self, element: Any, lanes: int = LANES) -> Value:
        """The bytes that lie here, as any type."""
        kind = ir.VectorType(element, lanes) if lanes else element
        return Value(self.program, self.program.builder.load(self.address, align=1, typ=kind))

    def load(self, lanes: int = LANES) -> Value:
        value = self.read(self.element, lanes)
        return value.from_bfloat16() if self.element == SHORT else value

    def item(self) -> Value:
        value = self.load(0)
        return value.cast("sext", INDEX) if self.element == WORD else value

    def write(self, value: Value) -> None:
        self.program.builder.store(value.raw, self.address, align=1)

    def store(self, value: Value) -> None:
        if self.element == WORD and value.element == INDEX:
            value = value.cast("trunc", WORD)
        self.write(value.to_bfloat16() if self.element == SHORT else value)


class Variable:
    """A value that a loop or a branch may change. It lives in a register."""

    def __init__(self, first: Value) -> None:
        self._program, self._kind = first.program, first.raw.type
        self._address = first.program.allocate(self._kind)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._program, self._program.builder.load(self._address, typ=self._kind))

    @value.setter
    def value(self, value: Value) -> None:
        self._program.builder.store(value.raw, self._address)


class Program:
    def __init__(self, function: Any, has_bfloat16: bool) -> None:
        self.has_bfloat16 = has_bfloat16  # AVX512-BF16
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.builder.branch(body := function.append_basic_block())
        self.builder.position_at_end(body)

    def value(self, number: Operand, element: Any = FLOAT) -> Value:
        return number if isinstance(number, Value) else Value(self, element(number))

    def vector(self, number: float, element: Any = FLOAT) -> Value:
        return self.value(number, element).spread()

    def lane_numbers(self) -> Value:
        return Value(self, ir.VectorType(WORD, LANES)([*range(LANES)]))

    def call(self, name: str, *operands: Any) -> Value:
        """An intrinsic that returns the type of its first operand. LLVM completes an overloaded name."""
        module, kind = self.builder.module, operands[0].type
        if ".x86." not in name:
            name += f".v{kind.count}f32" if isinstance(kind, ir.VectorType) else ".f32"
        signature = ir.FunctionType(kind, [operand.type for operand in operands])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(function, operands))

    def allocate(self, kind: Any) -> Any:
        with self.builder.goto_entry_block():
            address = self.builder.alloca(kind)
        address.align, address.type = 64, ir.PointerType()
        return address

    def scratch(self, element: Any, *shape: int) -> Array:
        """On the thread's stack."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Array(self, self.allocate(ir.ArrayType(element, math.prod(shape))), element, strides)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        branch: AbstractContextManager[None] = self.builder.if_then(condition.raw)
        return branch

    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def range(self, stop: Operand, step: int = 1, start: Operand = 0) -> Iterator[Value]:
        index = Variable(self.value(start, INDEX))
        for _ in self.loop(lambda: index.value < stop):
            yield index.value
            index.value += step


def exp2(x: Value, degree: int = 4) -> Value:
    """For x up to 128. It is 0 from -127 down. The error is 6e-5 at degree 4, and 2e-7 at degree 6."""
    magic = 1.5 * 2**23 + 127  # adding it leaves x's nearest integer in the low bits, biased as an exponent
    x = x.at_least(-127)
    rounded = x + magic
    fraction = x - (rounded - magic)
    *terms, highest = (math.log(2) ** power / math.factorial(power) for power in range(degree + 1))
    series = x.program.value(highest)
    for term in reversed(terms):
        series = fraction.fma(series, term)
    return series * (rounded.cast("bitcast", WORD) << 23).cast("bitcast", FLOAT)


def dot_pairs(total: Value, a: Value, b: Value) -> Value:
    """Each lane of `a` and `b` holds two bfloat16s. Adds both products to that lane of `total`."""
    program = total.program
    if program.has_bfloat16:
        pairs = (x.spread().cast("bitcast", _Bfloat(), 2 * LANES).raw for x in (a, b))
        return program.call("llvm.x86.avx512bf16.dpbf16ps.512", total.raw, *pairs)
    for halves in (a & -0x10000, b & -0x10000), (a << 16, b << 16):
        first, second = (half.cast("bitcast", FLOAT) for half in halves)
        total = first.fma(second, total)
    return total


def interleave(a: Value, b: Value) -> list[Value]:
    """a0 b0 a1 b1 and so on, in two vectors."""
    places = [lane + side for lane in range(a.lanes) for side in (0, a.lanes)]
    return [a.shuffle(b, places[: a.lanes]), a.shuffle(b, places[a.lanes :])]


def transpose(rows: list[Value]) -> list[Value]:
    """Of as many vectors as each has lanes."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [vector for row in range(half) for vector in interleave(rows[row], rows[row + half])]
    return rows
