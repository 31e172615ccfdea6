import hashlib
import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tedsl as te
from tedsl.runtime.artifact import decode
from tedsl.runtime.loading import kernel_from
from tests.runtime.probes import scaled_gather


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "gather.tedsl"
    scaled_gather().export(path)
    return path.read_bytes()


def test_a_damaged_file_is_refused_wherever_the_damage_is(exported):
    for position in [*range(60), *range(60, len(exported), 37)]:
        flipped = exported[:position] + bytes([exported[position] ^ 4]) + exported[position + 1 :]
        for data in exported[:position], flipped:
            with pytest.raises(te.TargetError, match="the file"):
                decode(data, "the file")


def test_a_newer_format_asks_for_an_upgrade(exported):
    with pytest.raises(te.TargetError, match=r"format version 3.*upgrade"):
        decode(exported[:8] + struct.pack("<I", 3) + exported[12:], "the file")


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)) and key != "features":
            yield from places(tree[key])


_LEAVES = st.none() | st.integers(-3, 70) | st.sampled_from(["", "size", "+", "output", "int8", 0.5, {}])


@settings(max_examples=200)
@given(st.integers(0, 10**6), st.recursive(_LEAVES, lambda inner: st.lists(inner, max_size=3), max_leaves=4))
def test_any_header_with_a_right_checksum_is_refused_or_describes_a_kernel(exported, number, value):
    (length,) = struct.unpack_from("<I", exported, 44)
    header = json.loads(exported[48 : 48 + length])
    choices = list(places(header))
    holder, key = choices[number % len(choices)]
    holder[key] = value
    text = json.dumps(header).encode()
    rest = struct.pack("<I", len(text)) + text + exported[48 + length :]
    try:
        kernel = kernel_from(decode(exported[:12] + hashlib.sha256(rest).digest() + rest, "the file"))
        with pytest.raises(te.TedslError):
            kernel(np.zeros(3, "complex64"), np.zeros(3, "int64"), 1.0)
    except te.TargetError:
        return
    assert repr(kernel).startswith("<Kernel")
