"""``make gpu``: run the tests, the fuzzer and the benchmarks on this machine's GPU, and write one report.

It installs nothing and needs no network. With ``--rehearse`` it takes the same steps in the emulator.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_NEEDED = "numpy llvmlite sympy networkx ml_dtypes rich cuda.bindings torch pytest xdist hypothesis"
_TESTS = "gpu ops nn autodiff schedules codegen/cuda driver lang fuzz"
_MOST_JOBS = 12
_REPORTED_LINES = 80


def steps(device: str | None, seed: int) -> dict[str, list[str]]:
    """Return the arguments of Python for each step. ``device`` is the GPU's target, if there is one."""
    jobs = min(os.cpu_count() or 1, _MOST_JOBS)
    selected = "cuda or gpu" if device else "cuda and not slow"
    folders = [f"tests/{name}" for name in _TESTS.split()]
    fuzzing = ["--cuda=1", f"--seed={seed}", f"--cases={(50 if device else 10) * jobs}", f"--jobs={jobs}"]
    return {
        "tests": ["-m", "pytest", "-q", "--tb=short", f"-n{jobs}", "-m", selected, *folders],
        "fuzzer": ["-m", "tests.fuzz", *fuzzing, "--shrink=0", f"--device={device or 'cuda -emulate'}"],
        "benchmarks": ["-m", "benchmarks.gpu", *([] if device else ["--rehearse"])],
    }


def describe_gpu() -> tuple[str, str]:
    """Return the target of PyTorch's GPU, and a description of the machine."""
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU. To rehearse in the emulator: make gpu OPTIONS=--rehearse")
    from tedsl.codegen.cuda.nvrtc import nvrtc_version

    major, minor = torch.cuda.get_device_capability()
    versions = f"PyTorch {torch.__version__}, NVRTC {nvrtc_version()}, Python {platform.python_version()}"
    # A card that is capped below its default power slows arithmetic far more than a copy.
    query = ["nvidia-smi", "--query-gpu=power.limit,power.default_limit", "--format=csv"]
    power = subprocess.run(query, capture_output=True, text=True).stdout
    about = f"{torch.cuda.get_device_name()}, {versions}.\n\n```text\n{power}```"
    return f"cuda -arch=sm_{major}{minor}", about


def run(name: str, arguments: Sequence[str], environment: dict[str, str]) -> tuple[bool, str]:
    """Show a step's output as it comes, and return whether it passed, with its part of the report."""
    start, lines = time.monotonic(), []
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    passed = not process.returncode
    text = "".join(lines if name == "benchmarks" else ["```text\n", *lines[-_REPORTED_LINES:], "```\n"])
    outcome = "passed" if passed else "FAILED"
    return passed, f"## {name.capitalize()}: {outcome} in {time.monotonic() - start:.0f} s\n\n{text}"


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    return bool(importlib.util.find_spec(package) and importlib.util.find_spec(module))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=list(steps(None, 0)), default=list(steps(None, 0)))
    parser.add_argument("--seed", type=int, default=0, help="the fuzzer's first")
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-report.md")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if missing := [name for name in _NEEDED.split() if not _is_installed(name)]:
        raise SystemExit(
            f"{sys.executable} lacks {', '.join(missing)}. Choose another with PYTHON=, or beside a CUDA "
            'build of PyTorch run: pip install ".[cuda]" pytest pytest-xdist hypothesis'
        )
    device, machine = (None, "A rehearsal: nothing ran on a GPU.") if options.rehearse else describe_gpu()
    parts, failures = [f"# tedsl on a GPU\n\n{machine}\n"], 0
    with tempfile.TemporaryDirectory(prefix="tedsl-gpu-") as cache:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))),
            "TEDSL_CACHE_DIR": cache,
            "TEDSL_RECORDS": os.path.join(cache, "records.sqlite"),
            "TEDSL_TEST_GPU": "1" if device else "",
            # Several processes share the GPU, and JAX would take most of its memory for the first.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        for name in options.steps:
            passed, text = run(name, steps(device, options.seed)[name], environment)
            failures += not passed
            parts.append(text)
            options.output.write_text("\n".join(parts))
    print(f"\n{failures} of {len(options.steps)} steps failed. The report is {options.output}")
    return failures


if __name__ == "__main__":
    sys.exit(main())
