import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tedsl.errors import TargetError
from tedsl.target import parse_target
from tedsl.target.host import ask_llvm, why_not_runnable


@pytest.mark.parametrize(
    ("text", "vector_bytes", "registers", "has", "lacks"),
    [
        ("llvm -mtriple=x86_64-linux-gnu", 16, 16, {"sse2"}, {"sse4.1", "avx"}),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", 32, 16, {"avx2", "fma", "f16c"}, {"avx512f"}),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", 64, 32, {"avx512f", "avx2"}, {"avx512bf16"}),
        ("llvm -mtriple=x86_64-linux-gnu -mattr=+avx2", 32, 16, {"avx", "sse4.2"}, {"fma"}),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=znver4 -mattr=-avx2", 32, 16, {"avx"}, {"avx512bw"}),
        ("llvm -mtriple=aarch64-linux-gnu", 16, 32, {"neon"}, {"sse2"}),
        ("llvm -mtriple=arm64-apple-darwin -mcpu=apple-m1", 16, 32, {"neon", "fullfp16"}, {"bf16"}),
    ],
)
def test_a_cpu_has_its_instruction_sets(text, vector_bytes, registers, has, lacks):
    target = parse_target(text)
    assert (target.vector_bytes, target.vector_registers) == (vector_bytes, registers)
    assert has <= target.features and not lacks & target.features


def test_the_host_is_what_llvm_says_it_is():
    triple, _, features = ask_llvm()
    target = parse_target("llvm")
    assert target.machine == triple.partition("-")[0]
    assert not features or target.features == set(features)
    assert why_not_runnable(target) is None


def test_code_for_another_machine_is_not_runnable():
    here = parse_target("llvm")
    other = "aarch64" if here.machine == "x86_64" else "x86_64"
    assert other in why_not_runnable(parse_target(f"llvm -mtriple={other}-linux-gnu"))
    assert "xop" in why_not_runnable(dataclasses.replace(here, features=here.features | {"xop"}))


def test_cuda_defaults_to_sm_90_and_knows_each_architectures_limits():
    assert (parse_target("cuda").arch, parse_target("cuda").max_cluster_size) == (90, 8)
    ampere = parse_target("cuda -emulate -arch=sm_80")
    assert (ampere.emulate, ampere.max_cluster_size, ampere.max_shared_bytes) == (True, 1, 166912)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "start with"),
        ("opencl", "start with"),
        (3, "not int"),
        ("llvm -mcpu=pentium9", "unknown .* CPU 'pentium9'"),
        ("llvm -mcpu", "needs a value"),
        ("llvm -arch=sm_90", "unknown llvm option"),
        ("llvm -mcpu=native -mcpu=native", "twice"),
        ("llvm -mtriple=riscv64-linux-gnu", "x86_64 and aarch64"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "-mtriple=x86_64"),
        ("llvm -mattr=avx2", r"\+ or -"),
        ("llvm -mtriple=x86_64-linux-gnu -mattr=-sse2", "cannot be turned off"),
        ("cuda -arch=sm_12", "sm_90"),
        ("cuda -emulate=yes", "takes no value"),
        ("cuda -launcher=cupy", "pycuda"),
    ],
)
def test_a_malformed_target_says_what_to_write(text, message):
    with pytest.raises(TargetError, match=message):
        parse_target(text)


_OPTIONS = st.sampled_from(
    [
        "-mcpu=haswell",
        "-mattr=+avx2,-fma",
        "-mattr=,",
        "-mtriple=arm64-linux",
        "--arch=sm_86",
        "-emulate",
        "-",
    ]
)
_NAMES = st.sampled_from(["-mcpu=", "-mattr=", "-mtriple=", "-arch=", "-launcher=", ""])
_WORDS = _OPTIONS | st.builds(str.__add__, _NAMES, st.text(max_size=5))


@settings(max_examples=200)
@given(st.sampled_from(["llvm", "cuda", ""]), st.lists(_WORDS, max_size=3))
def test_any_text_is_refused_or_survives_printing(kind, words):
    try:
        target = parse_target(" ".join([kind, *words]))
    except TargetError:
        return
    assert parse_target(str(target)) == target
