"""Launches and bytes, counted from optimised HLO text."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

SECTOR = 32  # bytes; a strided read fetches at least this much
COLLECTIVES = "all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter"
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\](?:\{([\d,]*))?")
LINE = re.compile(r"\s*(ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")


class Op(NamedTuple):
    name: str
    type: str
    code: str
    operands: list[str]
    text: str  # inside the brackets
    rest: str

    @property
    def dims(self):
        return _ints(ARRAY.search(self.type)[2])

    @property
    def size(self):
        return sum(_width(kind) * math.prod(_ints(dims)) for kind, dims, _ in ARRAY.findall(self.type))

    def called(self, key):
        return re.search(rf"\b{key}=%([\w.-]+)", self.rest)[1]


class Kernel(NamedTuple):
    op: Op
    count: int
    read: float
    written: float


def count(hlo):
    """Every launch in optimised HLO text, with loop bodies multiplied by their trips."""
    parts = _parse(hlo)

    def walk(name, times):
        ops = parts[name]
        for op in ops.values():
            if op.code == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)"', op.rest)
                assert trips, "a loop of unknown length"
                yield from walk(op.called("body"), times * int(trips[1]))
            elif op.code == "call":
                yield from walk(op.called("to_apply"), times)
            elif op.code == "conditional":  # as if every branch ran
                for branch in re.findall(r"%([\w.-]+)", op.rest):
                    yield from walk(branch, times) if branch in parts else ()
            elif op.code == "async-start":
                yield from walk(op.called("calls"), times)
            elif op.code == "fusion":
                yield Kernel(op, times, *_fusion(parts[op.called("calls")]))
            elif op.code not in FREE and not op.code.endswith("-done"):
                gemm = "__cublas" in op.rest  # whose second result is a workspace
                written = 4 * math.prod(op.dims) if gemm else op.size
                read = sum(ops[x].size for x in set(op.operands))
                yield Kernel(op, times, read, written)

    return list(walk("ENTRY", 1))


def _fusion(ops):
    """Bytes read and written. Each input counts once, and only the share that slices take of it."""
    root = list(ops.values())[-1]
    needs, written = defaultdict(dict), 0
    for out in [ops[x] for x in root.operands] if root.code == "tuple" else [root]:
        while out.code == "bitcast":
            out = ops[out.operands[0]]
        if out.code == "dynamic-update-slice":  # in place
            out = ops[out.operands[1]]
        needs[out.name]["all"] = 1.0
        written += out.size
    for op in reversed(ops.values()):
        for place, operand in enumerate(op.operands):
            need = needs[op.name]
            if need and place == 0 and op.code in ("slice", "dynamic-slice", "gather"):
                need = {
                    f"{op.code} {op.type} {op.rest[:60]}": min(1, sum(need.values()))
                    * _share(op, ops[operand])
                }
            needs[operand].update(need)
    read = sum(
        op.size * min(1, sum(needs[op.name].values())) for op in ops.values() if op.code == "parameter"
    )
    return read, written


def _share(piece, whole):
    kind, _, layout = ARRAY.search(whole.type).groups()
    share = piece.size / whole.size
    if piece.code == "gather" or not layout:
        return share
    minor = next((axis for axis in _ints(layout) if whole.dims[axis] > 1), 0)
    return share * max(1, min(SECTOR / _width(kind), whole.dims[minor]) / piece.dims[minor])


def _parse(hlo):
    parts, ops = {}, None
    for line in hlo.splitlines():
        if head := re.match(r"(ENTRY )?%([\w.-]+) .*\{$", line):
            ops = parts["ENTRY" if head[1] else head[2]] = {}
        elif ops is not None and (found := LINE.match(line)):
            _, name, kind, code, text, rest = found.groups()
            ops[name] = Op(name, kind, code, re.findall(r"%([\w.-]+)", text), text, rest or "")
    return parts


def _ints(text):
    return [int(x) for x in text.split(",") if x]


def _width(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) / 8


def exchanged(kernels):
    """Bytes that one device gets from the others."""
    return sum(k.count * max(k.read, k.written) for k in kernels if k.op.code.startswith(COLLECTIVES))
