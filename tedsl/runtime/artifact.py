"""All that a compiled kernel is, as data, and the format in which it is exported, cached and pickled.

The format is described in docs/runtime.md.
"""

from __future__ import annotations

import hashlib
import json
import struct
from typing import Any, NamedTuple

from tedsl._version import VERSION
from tedsl.errors import TargetError
from tedsl.ir.dtypes import BITS
from tedsl.ir.signature import (
    MAX_RANK,
    SIZE_OPERATORS,
    CheckSite,
    Parameter,
    Requirement,
    Signature,
    evaluate_size,
)
from tedsl.target import Target

MAGIC = b"\x89TEDSL\r\n"
FORMAT_VERSION = 2
"""Version 2 only adds to version 1, so one reader serves both."""
_PREFIX = struct.Struct("<8sI32sI")  # Magic, version, SHA-256 of all that follows it, header bytes.
_CHECKED_FROM = _PREFIX.size - 4


class Artifact(NamedTuple):
    signature: Signature
    target: Target
    files: dict[str, bytes]
    """The code, by name: an object file and its source, say."""
    details: dict[str, Any]
    """JSON data of the back end's own."""


def encode(artifact: Artifact) -> bytes:
    signature = artifact.signature
    header = {
        "tedsl": VERSION,
        "target": {**vars(artifact.target), "features": sorted(artifact.target.features)},
        "signature": {
            **signature._asdict(),
            "parameters": [parameter._asdict() for parameter in signature.parameters],
            "requirements": [requirement._asdict() for requirement in signature.requirements],
            "sites": [site._asdict() for site in signature.sites],
        },
        "details": artifact.details,
        "files": {name: len(data) for name, data in artifact.files.items()},
    }
    text = json.dumps(header).encode()
    body = b"".join([text, *artifact.files.values()])
    digest = hashlib.sha256(struct.pack("<I", len(text)) + body).digest()
    return _PREFIX.pack(MAGIC, FORMAT_VERSION, digest, len(text)) + body


def decode(data: bytes, origin: str) -> Artifact:
    """Read what ``encode`` wrote. Errors call the data ``origin``."""
    if not data.startswith(MAGIC):
        raise TargetError(f"{origin} is not a kernel that Kernel.export wrote for tedsl.load")
    damaged = f"{origin} is damaged or incomplete; export the kernel again"
    if len(data) < _PREFIX.size:
        raise TargetError(damaged)
    _, version, digest, length = _PREFIX.unpack_from(data)
    if not 1 <= version <= FORMAT_VERSION:
        raise TargetError(
            f"{origin} has format version {version}, and tedsl {VERSION} reads up to {FORMAT_VERSION}; "
            "upgrade tedsl, or export the kernel again"
        )
    if hashlib.sha256(data[_CHECKED_FROM:]).digest() != digest:
        raise TargetError(damaged)
    try:
        offset = _PREFIX.size + length
        header = json.loads(data[_PREFIX.size : offset])
        files = {}
        for name, size in header["files"].items():
            _expect(size >= 0)
            files[name], offset = data[offset : offset + size], offset + size
        _expect(offset == len(data) and isinstance(header["details"], dict))
        return Artifact(_signature(header["signature"]), _target(header["target"]), files, header["details"])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise TargetError(damaged) from error


def _target(fields: dict[str, Any]) -> Target:
    target = Target(
        **{**{k: with_tuples(v) for k, v in fields.items()}, "features": frozenset(fields["features"])}
    )
    blank = vars(Target("llvm", ""))
    _expect(all(type(value) is type(blank[name]) for name, value in vars(target).items()))
    _expect(target.kind in ("llvm", "cuda") and all(isinstance(name, str) for name in target.features))
    return target


def _signature(fields: dict[str, Any]) -> Signature:
    def records(kind: Any, name: str) -> tuple[Any, ...]:
        return tuple(
            kind(**{key: with_tuples(value) for key, value in item.items()}) for item in fields[name]
        )

    signature = Signature(
        fields["name"],
        records(Parameter, "parameters"),
        tuple(fields["sizes"]),
        records(Requirement, "requirements"),
        records(CheckSite, "sites"),
    )
    texts = [signature.name, *signature.sizes]
    sizes = [requirement.condition for requirement in signature.requirements]
    for name, role, dtype, shape, overwrites in signature.parameters:
        _expect(role in ("input", "output", "scalar", "size") and len(shape) <= MAX_RANK)
        _expect(dtype in BITS)
        _expect(overwrites is None or signature.parameters[overwrites].role == "input")
        texts.append(name)
        sizes += shape
    texts += [requirement.message for requirement in signature.requirements]
    _expect(all(isinstance(text, str) for text in texts))
    _expect(all(0 <= site.position_rank <= MAX_RANK for site in signature.sites))
    for size in sizes:
        _expect(isinstance(size, int) or size[0] == "size" or size[0] in SIZE_OPERATORS)
        evaluate_size(size, [1] * len(signature.sizes))
    return signature


def with_tuples(value: Any) -> Any:
    """Undo what JSON does to tuples."""
    return tuple(with_tuples(item) for item in value) if isinstance(value, list) else value


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("the header does not describe a kernel")
