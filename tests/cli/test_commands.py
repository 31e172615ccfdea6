"""What show, check, bench and doctor print, and their exit codes."""

import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import tedsl as te
from tedsl.cli import doctor
from tests.cli.commands import tedsl

pytestmark = pytest.mark.usefixtures("folder")
LOSS = "softmax_cross_entropy f32:32,40 i64:32 --grad"
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.path.dirname(os.path.dirname(te.__file__)), "TERM": "xterm"}
ENVIRONMENT.pop("NO_COLOR", None)


def test_show_prints_the_graph_the_schedule_and_the_loops_as_plain_text():
    code, out, err = tedsl(f"show {LOSS}")
    assert (code, err) == (0, "")
    assert [line for line in out.splitlines() if line.startswith("==")] == [
        "== graph",
        "== plan",
        "== schedule",
        "== ir",
    ]
    assert "comm_reduce" in out and "logits: float32[32, 40]" in out and "\x1b" not in out


def test_the_schedule_that_show_prints_can_be_run():
    x = te.placeholder((64, 300), name="x")
    names = {"te": te, "outputs": [te.ops.softmax(x)]}
    exec(tedsl("show softmax f32:64,300 --schedule").out, names)
    assert repr(names["s"]) == repr(te.auto_schedule(names["outputs"]))


def test_show_steps_through_the_passes():
    shown = tedsl(f"show {LOSS} --passes --ir --after vectorize --diff vectorize --json").json
    assert next(iter(shown["passes"])) == "build_loops" and "expand_math" in shown["passes"]
    assert "in vectorized(" in shown["ir"] and "in vectorized(" not in shown["after vectorize"]
    assert any(
        line.startswith("-") and "in vectorized(" in line for line in shown["diff vectorize"].splitlines()
    )


@pytest.mark.parametrize(
    ("view", "words"), [("llvm", "define "), ("asm", "ret"), ("cuda", "__global__"), ("ptx", ".target sm_90")]
)
def test_show_prints_each_kind_of_code(view, words):
    assert words in tedsl(f"show exp f32:n --{view}").out


def test_the_graph_says_which_stages_share_a_loop_nest():
    graph = tedsl("show softmax f32:64,300 --graph --json").json["graph"]
    assert {node["group"] for node in graph if node["role"] != "input"} == {1}
    unfused = tedsl("show kernels.py:unbound f32:4,3 i64:4 --graph --json").json["graph"]
    assert [node["group"] for node in unfused if node["role"] != "input"] == [1, 2]


def test_named_values_are_options_sizes_and_arrays():
    line = "show nll_loss f32:n,c i64:n c=7 --ir weights=f32:c reduction=none"
    assert "predictions: float32[n, 7], targets: int64[n], weights: float32[7], " in tedsl(line).out
    assert "factor: float64" in tedsl("show kernels.py:scaled f64:3 factor=2.5 flip=true --ir").out
    assert "multiply: float32[n]" in tedsl("show kernels.py:branching f32:n power=2.0 --ir").out


def test_gradients_go_to_the_chosen_arguments_and_a_result_with_axes_gets_a_head():
    head = tedsl("show matmul f32:2,3 f32:3,4 --wrt b --ir").out.splitlines()[0]
    assert "head_gradient: float32[2, 4]" in head and "d_b: float32[3, 4]" in head and "d_a" not in head


def test_check_passes_a_right_kernel_and_shrinks_large_shapes_for_finite_differences():
    code, out, _ = result = tedsl("check softmax_cross_entropy f32:300,200 i64:300 --grad --json")
    assert code == 0, out
    assert [each["ok"] for each in result.json["checks"].values()] == [True, True, True]
    assert "[300, 200]" not in result.json["checks"]["gradients"]["detail"]


def test_check_fails_a_wrong_gradient():
    code, out, _ = tedsl("check kernels.py:wrong_gradient f64:5")
    assert code == 1 and "gradients  FAILED" in out and "values     ok" in out


def test_check_fails_wrong_values(monkeypatch):
    monkeypatch.setattr("tedsl.cli.check.build", lambda *_: lambda x: np.log(x) + 1e-2)
    result = tedsl("check kernels.py:by_hand --json")
    assert result.code == 1 and result.json["checks"]["values"]["ok"] is False


def test_check_gives_the_findings_of_a_schedule_and_passes_it_for_the_cpu():
    result = tedsl("check kernels.py:unbound f32:n,c i64:n --target cuda --json")
    assert result.code == 1 and [each["kind"] for each in result.json["findings"]] == ["unbound"] * 2
    assert "kernels.py:" in tedsl("check kernels.py:unbound f32:n,c i64:n --target cuda").out
    assert tedsl("check kernels.py:unbound f32:n,c i64:n").code == 0
    refused = tedsl("show kernels.py:unbound f32:n,c i64:n --cuda")
    assert refused.code == 1 and len(refused.err.splitlines()) == 1


def test_check_uses_the_arrays_in_files():
    np.save("x.npy", np.arange(6, dtype=">f4").reshape(3, 2).T)
    np.save("t.npy", np.array([2, 0]))
    assert tedsl("check nll_loss x.npy t.npy").code == 0
    np.save("t.npy", np.array([3, 0]))
    code, _, err = tedsl("check nll_loss x.npy t.npy")
    assert code == 2 and "3" in err and len(err.splitlines()) == 1


def test_bench_counts_the_bytes_that_the_result_needs_and_holds_a_limit():
    found = tedsl(f"bench {LOSS} --seconds 0.01 --json").json
    assert (found["bytes_read"], found["bytes_written"]) == (32 * 40 * 4 + 32 * 8, 32 * 40 * 4 + 4)
    assert found["over_floor"] == found["seconds"] / found["floor_seconds"] > 0
    code, out, _ = tedsl(f"bench {LOSS} --seconds 0.01 --at-most 1e-6")
    assert code == 1 and " roof" in out


def test_bench_holds_a_large_product_to_the_arithmetic_roof():
    found = tedsl("bench matmul f32:384,384 f32:384,384 --seconds 0.03 --json").json
    assert (found["flops"], found["roof"]) == (2 * 384**3, "arithmetic")
    assert found["over_roof"] == pytest.approx(found["seconds"] * found["peak_flops"] / found["flops"])


def test_bench_counts_traffic_in_the_emulator_and_gives_no_time():
    found = tedsl("bench exp f32:n --target 'cuda -emulate' --json").json
    assert found["seconds"] is None and found["sizes"] == {"n": 256}
    assert found["global_bytes_read"] == found["global_bytes_written"] == 1024


def test_doctor_tries_each_target_and_says_how_to_get_what_is_missing(monkeypatch):
    monkeypatch.setitem(doctor._PROBES, "tune", (doctor._installed("no_such_module"), "pip install it"))
    result = tedsl("doctor --json")
    capabilities = result.json["capabilities"]
    assert result.code == 0 and capabilities["cpu"]["ok"] and capabilities["emulator"]["ok"]
    assert capabilities["gpu"]["ok"] == ("cuda" in te.testing.available_targets())
    code, out, _ = tedsl("doctor --require tune")
    assert code == 1 and "to get it: pip install it" in out


def test_doctor_fails_on_damaged_records_and_leaves_them_untouched(folder, monkeypatch):
    (folder / "records").write_bytes(b"not a database" * 100)
    monkeypatch.setenv("TEDSL_RECORDS", str(folder / "records"))
    code, _, err = tedsl("doctor")
    assert code == 1 and len(err.splitlines()) == 1 and "damaged" in err
    assert (folder / "records").read_bytes() == b"not a database" * 100


def test_the_module_runs_with_colour_on_a_terminal():
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "tedsl", "show", "exp", "f32:4", "--ir"]
    subprocess.run(command, stdout=writer, env=ENVIRONMENT, check=True, timeout=120)
    assert b"\x1b[" in os.read(reader, 4096)
    os.close(reader)
    os.close(writer)


def test_a_reader_that_leaves_early_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tedsl", "show", "exp", "f32:4"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=ENVIRONMENT, timeout=120)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
