"""Compiles a small part of PTX to Python and runs it. Whatever it does not know, it rejects.

Each register becomes a local variable that holds a bit pattern, as an unsigned integer. Only
numbers and generated names reach the Python source, never the kernel's own text.

Of a launch that is too large for Python, only a sample runs: the first thread of some blocks, with
each loop cut short. The same launch always has the same sample.
"""

import ctypes
import functools
import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpusteward_lab.hardware.abi.device_memory import DeviceMemory

_MAX_INSTRUCTIONS = 5_000_000  # in one launch: the watchdog that ends an endless kernel
_LARGEST_WHOLE_LAUNCH = 1 << 16  # threads
_LARGEST_WHOLE_GRID, _SAMPLED_BLOCKS, _SAMPLED_BRANCHES = 4096, 16, 1
_WIDTHS = {f"{kind}{bits}": bits for kind in "usbf" for bits in (32, 64)} | {"pred": 1}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_INTEGER_TYPES = ("u32", "s32", "u64", "s64")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SPECIAL_REGISTERS = {
    "%tid.x": "thread % threads",
    "%ntid.x": "threads",
    "%ctaid.x": "thread // threads % blocks",
    "%nctaid.x": "blocks",
    "%smid": "thread // threads % sms",
}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_HEADER = re.compile(r"\s*\.version\s+(\d+)\.(\d+)\s+\.target\s+sm_(\d+)(\d)\s+\.address_size\s+64")
_ENTRY = re.compile(r"\s*(?:\.visible\s+)?\.entry\s+(\w+)\s*\(([^)]*)\)\s*\{(.*?;)\s*\}\s*", re.S)
_PARAMETER = re.compile(r"\s*\.param\s+\.([usbf](?:32|64))\s+(\w+)\s*")
_REGISTERS = re.compile(r"\.reg\s+\.(\w+)\s+(.+)", re.S)
_REGISTER = re.compile(r"\s*(%?[A-Za-z_]\w*)(?:<(\d{1,4})>)?\s*")
_LABEL = re.compile(r"([\w$]+)\s*:\s*")
_INSTRUCTION = re.compile(r"(?:@(!?)(%?\w+)\s+)?([a-z][\w.]*)(?:\s+(.*))?", re.S)
_ADDRESS = re.compile(r"\[\s*(%?\w+)\s*(?:\+\s*(-?\d+)\s*)?\]")
_INTEGER = re.compile(r"(-?(?:0[xX][0-9a-fA-F]+|[1-9][0-9]*|0))U?")
_FLOAT = re.compile(r"0[fF]([0-9a-fA-F]{8})")


class PtxError(ValueError):
    """The source is not valid PTX, or uses a part of PTX that is not simulated."""


@dataclass(frozen=True)
class Kernel:
    """One compiled `.entry`."""

    parameters: dict[str, int]  # widths in bits, in order
    code: Callable[..., None]


@dataclass(frozen=True)
class Module:
    """One compiled PTX source."""

    version: tuple[int, int]
    target: tuple[int, int]  # a compute capability
    kernels: dict[str, Kernel]


@functools.lru_cache(maxsize=16)
def parse(source: str) -> Module:
    """Compile PTX source. Raises PtxError."""
    text = _COMMENT.sub("", source).rstrip()
    if not (header := _HEADER.match(text)):
        raise PtxError("expected .version, .target and .address_size 64")
    kernels, position = {}, header.end()
    while position < len(text):
        if not (entry := _ENTRY.match(text, position)):
            raise PtxError(f"expected a kernel at {text[position : position + 40]!r}")
        kernels[entry[1]] = _compile_kernel(entry[2], entry[3])
        position = entry.end()
    major, minor, sm_major, sm_minor = map(int, header.groups())
    return Module((major, minor), (sm_major, sm_minor), kernels)


def run(
    kernel: Kernel,
    arguments: Sequence[int],
    memory: DeviceMemory,
    blocks: int,
    threads: int,
    copies: int = 1,
    sms: int = 1,
) -> None:
    """Run each thread in turn. Raises IllegalAddressError or TimeoutError."""
    by_name = dict(zip(kernel.parameters, arguments, strict=True))
    chosen, branches = range(blocks * threads * copies), _MAX_INSTRUCTIONS
    if is_sampled(len(chosen)):
        step = 1 if blocks <= _LARGEST_WHOLE_GRID else blocks // _SAMPLED_BLOCKS
        chosen, branches = chosen[:: step * threads], _SAMPLED_BRANCHES
    kernel.code(
        [*by_name.values()], memory.load, memory.store, blocks, threads, sms, chosen, branches
    )


def is_sampled(threads: int) -> bool:
    """Whether a launch of so many threads is too large to run whole."""
    return threads > _LARGEST_WHOLE_LAUNCH


@dataclass
class _Scope:
    """The names that a kernel declares. Its methods turn operands into Python expressions."""

    parameters: dict[str, int] = field(default_factory=dict)  # widths
    registers: dict[str, int] = field(default_factory=dict)  # widths
    labels: dict[str, int] = field(default_factory=dict)  # positions of instructions
    variables: dict[str, str] = field(default_factory=dict)  # of the registers that are used

    def declare(self, kind: str, declarations: str) -> None:
        for text in declarations.split(","):
            if kind not in _WIDTHS or not (register := _REGISTER.fullmatch(text)):
                raise PtxError(f"bad register declaration .{kind} {text!r}")
            name, count = register.groups()
            names = [f"{name}{n}" for n in range(int(count))] if count else [name]
            self.registers |= dict.fromkeys(names, _WIDTHS[kind])

    def register(self, name: str, bits: int) -> str:
        if self.registers.get(name) != bits:
            raise PtxError(f"{name!r} is not a declared register of {bits} bits")
        return self.variables.setdefault(name, f"r{len(self.variables)}")

    def operand(self, text: str, kind: str) -> str:
        bits = _WIDTHS[kind]
        if literal := (_FLOAT if kind == "f32" else _INTEGER).fullmatch(text):
            return str(int(literal[1], 16 if kind == "f32" else 0) & (1 << bits) - 1)
        return self.register(text, bits)

    def address(self, text: str) -> str:
        if not (match := _ADDRESS.fullmatch(text)):
            raise PtxError(f"bad address {text!r}")
        return f"{self.register(match[1], 64)} + {int(match[2] or 0)}"

    def parameter(self, text: str, bits: int) -> str:
        match = _ADDRESS.fullmatch(text)
        if not match or match[2] or self.parameters.get(match[1]) != bits:
            raise PtxError(f"{text!r} is not a parameter of {bits} bits")
        return f"arguments[{list(self.parameters).index(match[1])}]"


def _compile_kernel(signature: str, body: str) -> Kernel:
    scope = _Scope()
    for declaration in signature.split(",") if signature.strip() else ():
        if not (parameter := _PARAMETER.fullmatch(declaration)):
            raise PtxError(f"bad parameter {declaration!r}")
        scope.parameters[parameter[2]] = _WIDTHS[parameter[1]]
    instructions: list[str] = []
    # The added `ret` ends a thread that runs off the end, and gives a last label something to name.
    for statement in map(str.strip, f"{body} ret".split(";")):
        while label := _LABEL.match(statement):
            scope.labels[label[1]] = len(instructions)
            statement = statement[label.end() :]
        if registers := _REGISTERS.fullmatch(statement):
            scope.declare(registers[1], registers[2])
        else:
            instructions.append(statement)
    statements = [_translate_guarded(text, n, scope) for n, text in enumerate(instructions)]
    namespace: dict[str, Any] = {"add_floats": _add_floats, "multiply_add": _multiply_add}
    exec("\n".join(_function_source(statements, scope)), namespace)
    return Kernel(scope.parameters, namespace["kernel"])


def _function_source(statements: Sequence[str], scope: _Scope) -> Iterator[str]:
    """Yield the lines of a function that runs all of a launch's threads.

    A branch sets `pc` and starts the inner loop again, which skips the blocks before `pc`.
    """
    yield "def kernel(arguments, load, store, blocks, threads, sms, chosen, most_branches):"
    yield f"  budget = {_MAX_INSTRUCTIONS}"
    yield "  for thread in chosen:"
    yield "    branches = iter(range(most_branches, 0, -1))"
    yield f"    {' = '.join(['pc', *scope.variables.values()])} = 0"
    yield "    while True:"
    after_jumps = (
        n for n, line in enumerate(statements, 1) if line.endswith(("break", "continue"))
    )
    starts = sorted({0, len(statements), *scope.labels.values(), *after_jumps})
    for start, end in itertools.pairwise(starts):
        yield f"      if pc <= {start}:"
        yield f"        if (budget := budget - {end - start}) < 0: raise TimeoutError"
        yield from (f"        {statement}" for statement in statements[start:end])
    yield "      break"


def _translate_guarded(text: str, position: int, scope: _Scope) -> str:
    """Return the Python statement for an instruction, which may have a predicate."""
    if not (match := _INSTRUCTION.fullmatch(text)):
        raise PtxError(f"bad instruction {text!r}")
    negated, guard, opcode, rest = match.groups()
    operands = [operand.strip("{} \n\t") for operand in rest.split(",")] if rest else []
    statement = _translate(opcode.split("."), operands, scope)
    if guard is None:
        return statement
    condition = f"{scope.operand(guard, 'pred')} == {0 if negated else 1}"
    if opcode.startswith("bra") and scope.labels[operands[0]] <= position:
        condition += " and next(branches, 0)"
    return f"if {condition}: {statement}"


def _translate(opcode: list[str], operands: list[str], scope: _Scope) -> str:
    kind = opcode[-1]
    bits = _WIDTHS.get(kind, 0)
    match opcode, operands:
        case ["ret"], []:
            return "break"
        case ["bra"] | ["bra", "uni"], [label] if label in scope.labels:
            return f"pc = {scope.labels[label]}; continue"
        case ["ld", "param", _], [target, source]:
            return f"{scope.register(target, bits)} = {scope.parameter(source, bits)}"
        case ["mov", "u32" | "s32" | "b32"], [target, source] if source in _SPECIAL_REGISTERS:
            return f"{scope.register(target, bits)} = {_SPECIAL_REGISTERS[source]}"
        case ["ld", "global", _], [target, source] if bits >= 32:
            return f"{scope.register(target, bits)} = load({scope.address(source)}, {bits // 8})"
        case ["st", "global", _], [target, source] if bits >= 32:
            return f"store({scope.address(target)}, {bits // 8}, {scope.operand(source, kind)})"
        case ["red", "global", "add", _], [target, source] if kind in _INTEGER_TYPES:
            place = f"{scope.address(target)}, {bits // 8}"
            total = f"load({place}) + {scope.operand(source, kind)} & {(1 << bits) - 1}"
            return f"store({place}, {total})"
        case ["cvt", "u32" | "u64" as wanted, "u32" | "u64"], [target, source]:
            value = f"{scope.operand(source, kind)} & {(1 << _WIDTHS[wanted]) - 1}"
            return f"{scope.register(target, _WIDTHS[wanted])} = {value}"
        case ["mma", "sync", "aligned", "m16n8k8", "row", "col", "f32", "f16", "f16", "f32"], _:
            # A real one needs its whole warp. Here the results only depend on every input.
            names = [scope.register(operand, 32) for operand in operands]
            return f"{' = '.join(names[:4])} = hash(({', '.join(names[4:])})) & 0xFFFFFFFF"
        case _, [target, *sources] if bits >= 32:
            value, width = _arithmetic(opcode, [scope.operand(text, kind) for text in sources])
            return f"{scope.register(target, width)} = ({value}) & {(1 << width) - 1}"
    raise PtxError(f"unknown instruction {'.'.join(opcode)} {', '.join(operands)}")


def _arithmetic(opcode: list[str], inputs: list[str]) -> tuple[str, int]:
    """Return the expression that an instruction computes, and the width of its result."""
    kind = opcode[-1]
    bits = _WIDTHS[kind]

    def number(pattern: str) -> str:
        sign = 1 << bits - 1
        return f"(({pattern} ^ {sign}) - {sign})" if kind.startswith("s") else pattern

    match opcode, inputs:
        case ["mov", _] | ["cvta", "to", "global", "u64"], [a]:
            return a, bits
        case ["add", "f32"], [a, b]:
            return f"add_floats({a}, {b})", bits
        case ["add", _], [a, b] if kind in _INTEGER_TYPES:
            return f"{a} + {b}", bits
        case ["sub", _], [a, b] if kind in _INTEGER_TYPES:
            return f"{a} - {b}", bits
        case ["mul", "lo", _], [a, b] if kind in _INTEGER_TYPES:
            return f"{a} * {b}", bits
        case ["mul", "wide", "u32" | "s32"], [a, b]:
            return f"{number(a)} * {number(b)}", 64
        case ["mad", "lo", _], [a, b, c] if kind in _INTEGER_TYPES:
            return f"{a} * {b} + {c}", bits
        case ["fma", "rn", "f32" | "f64"], [a, b, c]:
            return f"multiply_add({a}, {b}, {c}, {bits // 8})", bits
        case [operator, "b32" | "b64"], [a, b] if operator in _BITWISE:
            return f"{a} {_BITWISE[operator]} {b}", bits
        case ["shr", "u32" | "u64"], [a, b]:
            return f"{a} >> {b}", bits
        case ["setp", test, _], [a, b] if test in _COMPARISONS and kind in _INTEGER_TYPES:
            return f"{number(a)} {_COMPARISONS[test]} {number(b)}", 1
    raise PtxError(f"unknown instruction {'.'.join(opcode)} with {len(inputs)} inputs")


def _add_floats(a: int, b: int) -> int:
    total = sum(struct.unpack("<2f", struct.pack("<2I", a, b)))
    # c_float rounds an overflow to infinity, where struct would raise.
    return int.from_bytes(bytes(ctypes.c_float(total)), "little")


def _multiply_add(a: int, b: int, c: int, size: int) -> int:
    """Return a * b + c for floats of 4 or 8 bytes. Unlike a GPU, it rounds more than once."""
    kind = ctypes.c_float if size == 4 else ctypes.c_double
    x, y, z = (kind.from_buffer_copy(bits.to_bytes(size, "little")).value for bits in (a, b, c))
    return int.from_bytes(bytes(kind(x * y + z)), "little")
