"""Parses optimized HLO text, since jaxlib's HLO objects expose no shapes or attributes."""

import json
import math
import re
from typing import Any, NamedTuple

import numpy as np

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\]")
_KINDS = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}


class HloArray(NamedTuple):
    dtype: str  # The NumPy name. Every 8-bit float maps to float8_e4m3fn.
    shape: list[int]
    nbytes: float


class HloInstruction(NamedTuple):
    name: str
    result: str  # Its type, as text.
    opcode: str
    operands: list["HloInstruction"]
    attributes: str

    @property
    def arrays(self) -> list[HloArray]:
        return [_parse_array(*match) for match in _ARRAY.findall(self.result)]

    @property
    def nbytes(self) -> float:
        return sum(array.nbytes for array in self.arrays)

    @property
    def config(self) -> dict[str, Any]:
        text = self.attributes.partition("backend_config=")[2]
        return json.JSONDecoder().raw_decode(text)[0] if text.startswith("{") else {}

    def get_attribute(self, key: str) -> str:
        """Returns the text after `key=`, including braces, or "" if `key` is absent."""
        match = re.search(rf"\b{key}=(\{{.*?\}}|[^\s,]+)", self.attributes)
        return match[1] if match else ""

    def list_callees(self, key: str) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.get_attribute(key))

    def parse_groups(self, devices: int) -> list[list[int]]:
        """Returns a collective's rank groups, from a list, a transposed iota or mesh axes."""
        text = re.split("replica_groups=|source_target_pairs=", self.attributes)[1]
        if text.startswith("{"):
            listed = re.findall(r"\{([\d,]+)\}", text[: text.find("}}") + 2])
            return [parse_integers(group) for group in listed] or [list(range(devices))]
        if iota := re.match(r"\[\d+,(\d+)\]<=(\S+?)(?:, |$)", text):
            return _parse_iota(iota[2]).reshape(-1, int(iota[1])).tolist()
        mesh = re.match(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", text)
        assert mesh, text
        sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh[1])}
        offsets = np.zeros(1, int)
        for name, outer, size in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", mesh[3]):
            span = math.prod(list(sizes.values())[list(sizes).index(name) :]) // int(outer or 1)
            count = int(size or sizes[name])
            offsets = np.add.outer(offsets, np.arange(count) * (span // count)).ravel()
        return [(_parse_iota(mesh[2]) if mesh[2] else np.arange(devices))[offsets].tolist()]


class HloProgram(NamedTuple):
    """Each computation lists its instructions in execution order."""

    computations: dict[str, list[HloInstruction]]
    entry: str


def read_hlo(text: str) -> HloProgram:
    computations: dict[str, list[HloInstruction]] = {}
    entry, body, by_name = "", [], {}
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            name, result, opcode, operand_text, attributes = match.groups()
            operands = [by_name[x] for x in re.findall(r"%([\w.-]+)", operand_text)]
            by_name[name] = HloInstruction(name, result, opcode, operands, attributes)
            body.append(by_name[name])
        elif header := _HEADER.match(line):
            body, by_name = computations.setdefault(header[2], []), {}
            entry = header[2] if header[1] else entry
    return HloProgram(computations, entry)


def parse_integers(text: str) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", text)]


def _parse_array(kind: str, bits: str, dims: str) -> HloArray:
    dtype = _KINDS.get(kind, kind) + bits + "_e4m3fn" * (kind + bits == "f8")
    return HloArray(
        dtype, parse_integers(dims), math.prod(parse_integers(dims)) * int(bits or 8) / 8
    )


def _parse_iota(text: str) -> np.ndarray:
    if not text.startswith("["):
        return np.array(parse_integers(text))
    shape, _, order = map(parse_integers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or None).ravel()
