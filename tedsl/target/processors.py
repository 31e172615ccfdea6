"""The CPUs and GPUs that a target can name.

LLVM does not tell which features a named CPU has, so these tables do. The compiler is told to use
exactly the listed features, which makes the check against the host complete.
"""

from __future__ import annotations

from typing import NamedTuple

KIB = 1024
MIB = 1024 * KIB

# For each machine, every feature that can change generated code, with the features that it needs.
FEATURES: dict[str, dict[str, str]] = {
    "x86_64": {
        **dict.fromkeys(["sse2", "popcnt", "cx16", "sahf", "bmi", "bmi2", "tbm", "lzcnt"], ""),
        **dict.fromkeys(["movbe", "adx", "prfchw"], ""),
        **dict.fromkeys(["sse3", "gfni"], "sse2"),
        **dict.fromkeys(["ssse3", "sse4a"], "sse3"),
        "sse4.1": "ssse3",
        "sse4.2": "sse4.1",
        "avx": "sse4.2",
        **dict.fromkeys(["avx2", "fma", "f16c"], "avx"),
        "fma4": "avx sse4a",
        "xop": "fma4",
        **dict.fromkeys(["avxvnni", "avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16"], "avx2"),
        "avx512f": "avx2 fma f16c",
        **dict.fromkeys(["avx512cd", "avx512bw", "avx512dq", "avx512vl"], "avx512f"),
        **dict.fromkeys(["avx512ifma", "avx512vnni", "avx512vpopcntdq"], "avx512f"),
        **dict.fromkeys(["avx512vbmi", "avx512vbmi2", "avx512bitalg"], "avx512bw"),
        **dict.fromkeys(["avx512bf16", "avx512fp16"], "avx512bw"),
        "amx-tile": "avx512bw",
        **dict.fromkeys(["amx-bf16", "amx-int8"], "amx-tile"),
    },
    "aarch64": {
        **dict.fromkeys(["neon", "lse", "rcpc"], ""),
        **dict.fromkeys(["fullfp16", "dotprod", "bf16", "i8mm"], "neon"),
        "fp16fml": "fullfp16",
    },
}

# Features that some processors have and that tedsl never lets LLVM use.
UNUSED_FEATURES = {
    "x86_64": ("avx10.1", "avx10.2", "egpr", "ndd", "nf", "zu", "ccmp", "cf", "ppx", "push2pop2"),
    "aarch64": ("sve", "sve2", "sme", "mops"),
}


class Cpu(NamedTuple):
    features: str
    """Enough features to imply the rest."""
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 256 * KIB
    l3_bytes: int = 8 * MIB


_V2 = "sse4.2 popcnt cx16 sahf"
_V3 = f"{_V2} avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512cd avx512bw avx512dq avx512vl"
_BROADWELL = f"{_V3} adx prfchw"
_SKYLAKE_SERVER = f"{_V4} adx prfchw"
_ICELAKE = f"{_SKYLAKE_SERVER} gfni avx512ifma avx512vbmi avx512vbmi2 avx512vnni avx512bitalg avx512vpopcntdq"
_SAPPHIRE = f"{_ICELAKE} avx512bf16 avx512fp16 avxvnni amx-bf16 amx-int8"
_ZEN = f"{_BROADWELL} sse4a"
_ZEN4 = f"{_ICELAKE} sse4a avx512bf16"
_ARM82 = "neon lse rcpc fullfp16 dotprod"
_ARM86 = f"{_ARM82} fp16fml bf16 i8mm"

# The first CPU of each machine is its baseline, and of those with equal features, the first
# stands for a host that has them. Cache sizes are typical ones.
CPUS: dict[str, dict[str, Cpu]] = {
    "x86_64": {
        "x86-64": Cpu("sse2"),
        **dict.fromkeys(["x86-64-v2", "nehalem", "westmere"], Cpu(_V2)),
        "sandybridge": Cpu(f"{_V2} avx"),
        "ivybridge": Cpu(f"{_V2} f16c"),
        **dict.fromkeys(["x86-64-v3", "haswell", "core-avx2"], Cpu(_V3)),
        **dict.fromkeys(["broadwell", "skylake"], Cpu(_BROADWELL)),
        **dict.fromkeys(
            ["alderlake", "raptorlake", "meteorlake"],
            Cpu(f"{_BROADWELL} gfni avxvnni", 48 * KIB, 1280 * KIB, 24 * MIB),
        ),
        "x86-64-v4": Cpu(_V4, 32 * KIB, MIB, 32 * MIB),
        "skylake-avx512": Cpu(_SKYLAKE_SERVER, 32 * KIB, MIB, 32 * MIB),
        "cascadelake": Cpu(f"{_SKYLAKE_SERVER} avx512vnni", 32 * KIB, MIB, 32 * MIB),
        "cooperlake": Cpu(f"{_SKYLAKE_SERVER} avx512vnni avx512bf16", 32 * KIB, MIB, 32 * MIB),
        "icelake-client": Cpu(_ICELAKE, 48 * KIB, 512 * KIB, 8 * MIB),
        "tigerlake": Cpu(_ICELAKE, 48 * KIB, 1280 * KIB, 12 * MIB),
        "icelake-server": Cpu(_ICELAKE, 48 * KIB, 1280 * KIB, 48 * MIB),
        **dict.fromkeys(
            ["sapphirerapids", "emeraldrapids", "graniterapids"], Cpu(_SAPPHIRE, 48 * KIB, 2 * MIB, 96 * MIB)
        ),
        "znver3": Cpu(_ZEN, 32 * KIB, 512 * KIB, 32 * MIB),
        "znver2": Cpu(_ZEN, 32 * KIB, 512 * KIB, 16 * MIB),
        "znver1": Cpu(_ZEN, 32 * KIB, 512 * KIB, 8 * MIB),
        "znver4": Cpu(_ZEN4, 32 * KIB, MIB, 32 * MIB),
        "znver5": Cpu(f"{_ZEN4} avxvnni", 48 * KIB, MIB, 32 * MIB),
    },
    "aarch64": {
        **dict.fromkeys(["generic", "cortex-a53", "cortex-a57", "cortex-a72"], Cpu("neon")),
        **dict.fromkeys(["cortex-a76", "cortex-a78"], Cpu(_ARM82, 64 * KIB, 512 * KIB, 2 * MIB)),
        "neoverse-n1": Cpu(_ARM82, 64 * KIB, MIB, 32 * MIB),
        **dict.fromkeys(["neoverse-n2", "neoverse-v1", "neoverse-v2"], Cpu(_ARM86, 64 * KIB, MIB, 32 * MIB)),
        "apple-m1": Cpu(f"{_ARM82} fp16fml", 128 * KIB, 3 * MIB, 8 * MIB),
        **dict.fromkeys(["apple-m2", "apple-m3", "apple-m4"], Cpu(_ARM86, 128 * KIB, 4 * MIB, 8 * MIB)),
    },
}


class Gpu(NamedTuple):
    max_shared_bytes: int
    max_threads_per_sm: int
    max_cluster_size: int
    sm_count: int


# From the table of compute capabilities in the CUDA C++ Programming Guide. The SM counts are those
# of a T4, A100, A10, Orin, L40S, H100, B200, B300, Thor, RTX 5090 and GB10.
GPUS = {
    75: Gpu(64 * KIB, 1024, 1, 40),
    80: Gpu(163 * KIB, 2048, 1, 108),
    86: Gpu(99 * KIB, 1536, 1, 72),
    87: Gpu(163 * KIB, 1536, 1, 16),
    89: Gpu(99 * KIB, 1536, 1, 142),
    90: Gpu(227 * KIB, 2048, 8, 132),
    100: Gpu(227 * KIB, 2048, 8, 148),
    103: Gpu(227 * KIB, 2048, 8, 148),
    110: Gpu(227 * KIB, 1536, 8, 20),
    120: Gpu(99 * KIB, 1536, 8, 170),
    121: Gpu(99 * KIB, 1536, 8, 48),
}


def with_prerequisites(features: set[str], machine: str) -> set[str]:
    """Return ``features`` and all that they need."""
    result: set[str] = set()
    pending = list(features)
    while pending:
        feature = pending.pop()
        if feature not in result:
            result.add(feature)
            pending += FEATURES[machine][feature].split()
    return result
