"""Programs printed as LLVM functions: vector loops that make one pass over memory.

A function takes Python objects as they are, and last the bytes of its numbers: three int64s and
then the coefficients as doubles. The caller has checked types and bounds. Arithmetic is strict
IEEE, so a value's result depends neither on its place in an array nor on the processor.
It returns 1 if the program's `fits` was false for any value, and otherwise 0.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pserver_optimizers.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from pserver_optimizers.symbols import Program

_TYPES = {FLOAT16: "half", BFLOAT16: "i16", FLOAT32: "float", FLOAT64: "double"}
_OPERATIONS = {
    "add": "fadd {T} {0}, {1}",
    "sub": "fsub {T} {0}, {1}",
    "mul": "fmul {T} {0}, {1}",
    "div": "fdiv {T} {0}, {1}",
    "neg": "fneg {T} {0}",
    "abs": "call {T} @llvm.fabs.{suffix}({T} {0})",
    "sqrt": "call {T} @llvm.sqrt.{suffix}({T} {0})",
    "greater": "fcmp ogt {T} {0}, {1}",
    "equal": "fcmp oeq {T} {0}, {1}",
    "blank": "call {B} @llvm.is.fpclass.{suffix}({T} {0}, i32 64)",  # the class of +0.0
    "where": "select {B} {0}, {T} {1}, {T} {2}",
}
_LINE_BYTES = 64
_BYTES_AHEAD = 2048
_ROWS_AHEAD = 24
# In the C ABI, the first field is an array's data pointer, a float's value and a tuple's length.
_BODY_OFFSET = object.__basicsize__
_ITEMS_OFFSET = tuple.__basicsize__


class _Function:
    """A function's text, as it is written line by line."""

    def __init__(self, name: str, arrays: int, program: Program, dtype: DType) -> None:
        self.program, self.dtype = program, dtype
        parameters = "".join(f"ptr %array{n}, " for n in range(arrays))
        self.lines = [f"define i32 @{name}({parameters}ptr %numbers) nounwind {{"]
        self.open("entry")
        self.result = self.let("alloca i32")
        self.lines.append(f"store i32 0, ptr {self.result}")
        self.arguments = [f"%array{n}" for n in range(arrays)]
        self.integers = [self.field("i64", "%numbers", 8 * n) for n in range(3)]
        self.constants: dict[int, str] = {}
        for number, (operation, _, value) in enumerate(program.steps):
            if operation == "coefficient":
                double = self.field("double", "%numbers", 8 * (3 + int(value)))
            elif operation == "literal":
                double = "0x" + struct.pack(">d", value).hex()
            else:
                continue
            self.constants[number] = self.narrow(double)

    def text(self) -> str:
        end = [f"%result = load i32, ptr {self.result}", "ret i32 %result", "}", ""]
        return "\n".join([*self.lines, *end])

    def let(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def open(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def at(self, base: str, dtype: DType, index: str) -> str:
        return self.let(f"getelementptr {_TYPES[dtype]}, ptr {base}, i64 {index}")

    def field(self, kind: str, base: str, offset: int) -> str:
        place = self.let(f"getelementptr i8, ptr {base}, i64 {offset}")
        return self.let(f"load {kind}, ptr {place}, align 1")

    def data(self, array: str) -> str:
        return self.field("ptr", array, _BODY_OFFSET)

    def item(self, items: str, index: str) -> str:
        """The item at `index` of a Python tuple."""
        place = self.let(f"getelementptr ptr, ptr {items}, i64 {index}")
        return self.field("ptr", place, _ITEMS_OFFSET)

    def narrow(self, double: str) -> str:
        return self.let(f"fptrunc double {double} to float") if self.dtype == FLOAT32 else double

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label = f"if{len(self.lines)}"
        self.lines.append(f"br i1 {condition}, label %{label}, label %{label}.end")
        self.open(label)
        yield
        self.lines.append(f"br label %{label}.end")
        self.open(f"{label}.end")

    @contextmanager
    def loop(self, start: str, stop: str, stride: int) -> Iterator[str]:
        """Loop over the whole strides from `start` to `stop`. The index ends past the last one."""
        label, before = f"loop{len(self.lines)}", self.block
        self.lines.append(f"br label %{label}")
        self.open(label)
        index = self.let(f"phi i64 [{start}, %{before}], [%{label}.next, %{label}.again]")
        self.lines.append(f"%{label}.next = add i64 {index}, {stride}")
        fits = self.let(f"icmp sle i64 %{label}.next, {stop}")
        self.lines.append(f"br i1 {fits}, label %{label}.body, label %{label}.end")
        self.open(f"{label}.body")
        yield index
        self.lines.append(f"br label %{label}.again")
        self.open(f"{label}.again")
        self.lines.append(f"br label %{label}")
        self.open(f"{label}.end")

    def prefetch(self, place: str, ahead: int = 0) -> None:
        """A prefetch never faults, so the address may be out of bounds."""
        place = self.let(f"getelementptr i8, ptr {place}, i64 {ahead}")
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {place}, i32 0, i32 3, i32 1)")


class _Lanes:
    """Writes instructions that act on `width` values at once."""

    def __init__(self, function: _Function, width: int) -> None:
        self._function, self._let, self.width = function, function.let, width
        self._dtype = function.dtype
        self._constants = {n: self._splat(scalar) for n, scalar in function.constants.items()}

    def _vector(self, kind: DType | str) -> str:
        return f"<{self.width} x {kind if isinstance(kind, str) else _TYPES[kind]}>"

    def _splat(self, scalar: str) -> str:
        vector, indices = self._vector(self._dtype), self._vector("i32")
        first = self._let(f"insertelement {vector} poison, {_TYPES[self._dtype]} {scalar}, i32 0")
        return self._let(
            f"shufflevector {vector} {first}, {vector} poison, {indices} zeroinitializer"
        )

    def update(self, arrays: Sequence[str], gradient: str, wire: DType) -> str:
        """Run the program on the values at these addresses. Returns the new weights."""
        program, dtype = self._function.program, self._dtype
        types = {
            "T": self._vector(dtype),
            "B": self._vector("i1"),
            "suffix": f"v{self.width}f{8 * dtype.itemsize}",
        }
        values: list[str] = []
        for number, (operation, operands, value) in enumerate(program.steps):
            if number in self._constants:
                values.append(self._constants[number])
            elif operation == "array":
                values.append(self.load(arrays[int(value)], dtype))
            elif operation == "gradient":
                values.append(self.load(gradient, wire))
            else:
                arguments = [values[operand] for operand in operands]
                values.append(self._let(_OPERATIONS[operation].format(*arguments, **types)))
        for array, step in program.stores.items():
            self.store(arrays[array], dtype, values[step])
        if program.fits is not None:
            self._expect_all(values[program.fits])
        return values[program.weight]

    def _expect_all(self, conditions: str) -> None:
        """If any is false, the function returns 1. A branch that is never taken costs least."""
        function, mask = self._function, f"i{self.width}"
        bits = self._let(f"bitcast {self._vector('i1')} {conditions} to {mask}")
        with function.when(self._let(f"icmp ne {mask} {bits}, -1")):
            function.lines.append(f"store i32 1, ptr {function.result}")

    def add(self, total: str, factor: str, addend: str) -> None:
        """To the values at `total`, add `factor` times those at `addend`."""
        dtype, vector = self._dtype, self._vector(self._dtype)
        product = self._let(f"fmul {vector} {self._splat(factor)}, {self.load(addend, dtype)}")
        self.store(total, dtype, self._let(f"fadd {vector} {self.load(total, dtype)}, {product}"))

    def load(self, place: str, stored: DType) -> str:
        value = self._let(f"load {self._vector(stored)}, ptr {place}, align 1")
        if stored == BFLOAT16:  # the upper half of a float32
            bits = self._integer("shl", self._cast("zext", value, "i16", "i32"), 16)
            value, stored = self._cast("bitcast", bits, "i32", FLOAT32), FLOAT32
        return self._cast("fpext", value, stored, self._dtype)

    def store(self, place: str, stored: DType, value: str) -> None:
        if stored != self._dtype:
            value = self._cast("fptrunc", value, self._dtype, FLOAT32)
        if stored == FLOAT16:
            value = self._cast("fptrunc", value, FLOAT32, FLOAT16)
        elif stored == BFLOAT16:
            value = self._round_to_bfloat16(value)
        self._function.lines.append(f"store {self._vector(stored)} {value}, ptr {place}, align 1")

    def _round_to_bfloat16(self, value: str) -> str:
        """Round to the nearest value, and ties to even."""
        words = self._vector("i32")
        bits = self._cast("bitcast", value, FLOAT32, "i32")
        odd = self._integer("and", self._integer("lshr", bits, 16), 1)
        rounded = self._let(f"add {words} {self._integer('add', bits, 0x7FFF)}, {odd}")
        is_nan = self._let(f"fcmp uno {self._vector(FLOAT32)} {value}, {value}")
        quiet = self._integer("or", bits, 0x400000)
        bits = self._let(
            f"select {self._vector('i1')} {is_nan}, {words} {quiet}, {words} {rounded}"
        )
        return self._cast("trunc", self._integer("lshr", bits, 16), "i32", "i16")

    def _integer(self, operation: str, bits: str, constant: int) -> str:
        return self._let(f"{operation} {self._vector('i32')} {bits}, splat (i32 {constant})")

    def _cast(self, how: str, value: str, source: DType | str, target: DType | str) -> str:
        old, new = self._vector(source), self._vector(target)
        return value if old == new else self._let(f"{how} {old} {value} to {new}")


def dense(name: str, program: Program, dtype: DType, wire: DType) -> str:
    """name(weights, *states, gradient, addends, [start, size, echo, *coefficients])

    The gradient's type is `wire`. `addends` and `echo` are as for `Device.launch`.
    """
    function = _Function(name, 3 + len(program.states), program, dtype)
    *arrays, gradient, addends = function.arguments
    start, size, echo = function.integers
    arrays = [function.at(function.data(array), dtype, start) for array in arrays]
    gradient, count = function.data(gradient), function.field("i64", addends, _BODY_OFFSET)
    echoes = function.let(f"icmp ne i64 {echo}, 0")

    @contextmanager
    def each_addend(index: str) -> Iterator[tuple[str, str]]:
        """Yields an addend's factor, and the address of its value at `index`."""
        with function.loop("0", count, 1) as number:
            pair = function.item(addends, number)
            factor, array = function.item(pair, "0"), function.item(pair, "1")
            place = function.at(function.data(array), wire, index)
            yield function.narrow(function.field("double", factor, _BODY_OFFSET)), place

    done = "0"
    for width in (_LINE_BYTES // dtype.itemsize, 1):  # whole cache lines, then what is left over
        lanes = _Lanes(function, width)
        with function.loop(done, size, width) as done:
            places = [function.at(array, dtype, done) for array in arrays]
            source = function.at(gradient, wire, done)
            for place in (source, *(places[array] for array in program.touched)):
                function.prefetch(place, _BYTES_AHEAD)
            if wire == dtype:
                with each_addend(done) as (factor, addend):
                    function.prefetch(addend, _BYTES_AHEAD)
                    lanes.add(source, factor, addend)
            weights = lanes.update(places, source, wire)
            with function.when(echoes):
                lanes.store(source, wire, weights)
                if wire == dtype:
                    with each_addend(done) as (_, addend):
                        lanes.store(addend, wire, weights)
    return function.text()


def rows(name: str, program: Program, states: Sequence[str]) -> str:
    """name(addresses, gradients, [len(addresses), dim, 0, *coefficients])

    At each address but 0 lie a row's weights, and then its arrays of `states`.
    """
    function = _Function(name, 2, program, FLOAT32)
    let = function.let
    addresses, gradients = map(function.data, function.arguments)
    count, dim, _ = function.integers
    places_in_row = [0, *(states.index(s) + 1 if s in states else 0 for s in program.states)]

    def address(index: str) -> str:
        place = let(f"getelementptr ptr, ptr {addresses}, i64 {index}")
        return let(f"load ptr, ptr {place}, align 1")

    def row(start: str, number: str) -> str:
        return function.at(start, FLOAT32, let(f"mul i64 {number}, {dim}"))

    def arrays_at(start: str) -> list[str]:
        return [row(start, str(place)) for place in places_in_row]

    line = _LINE_BYTES // FLOAT32.itemsize
    widths = [_Lanes(function, width) for width in (line, 4, 1)]
    with function.loop("0", count, 1) as index:
        ahead = let(f"add i64 {index}, {_ROWS_AHEAD}")
        with function.when(let(f"icmp slt i64 {ahead}, {count}")):
            coming = arrays_at(address(ahead))
            with function.loop("0", let(f"add i64 {dim}, {2 * line - 2}"), line) as offset:
                for array in program.stores:
                    function.prefetch(function.at(coming[array], FLOAT32, offset))
        start = address(index)
        with function.when(let(f"icmp ne ptr {start}, null")):
            arrays, gradient, done = arrays_at(start), row(gradients, index), "0"
            for lanes in widths:
                with function.loop(done, dim, lanes.width) as done:
                    places = [function.at(array, FLOAT32, done) for array in arrays]
                    lanes.update(places, function.at(gradient, FLOAT32, done), FLOAT32)
    return function.text()
