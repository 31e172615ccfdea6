"""What of the GPU benchmarks can be exercised without a GPU."""

import pytest

from benchmarks.gpu import __main__ as benchmark
from benchmarks.gpu import cases, disassembly, timing


def test_a_rehearsal_checks_the_kernels_in_the_emulator(capsys):
    benchmark.main(["--rehearse", "--suites", "cross-entropy"])
    assert capsys.readouterr().out.count("is right in the emulator") == 2


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_loss_or_gradient_fails_the_check(spoiled, factor):
    case = cases.linear_cross_entropy(700, 8, 20)
    inputs = case.tensors("cpu")
    result = list(timing.step_of(case.in_torch, case, [inputs[0].float(), inputs[1].float(), inputs[2]])())
    assert timing.checked("tedsl", result, case, inputs) < 1e-5
    result[spoiled] = result[spoiled] * factor
    with pytest.raises(AssertionError, match="tedsl is wrong for linear_cross_entropy"):
        timing.checked("tedsl", result, case, inputs)


def test_the_report_counts_one_read_and_one_write():
    seconds = {"tedsl": 1e-3, "PyTorch": 3e-3, "torch.compile": 1.5e-3, "copy": 0.9e-3}
    results = {name: timing.Result(each, 0, 0) for name, each in seconds.items()}
    text = benchmark.report("cross-entropy", [cases.cross_entropy((1000, 250_000), "float32")], [results])
    assert text.splitlines()[-1] == "| 1000x250000 | float32 | 1 ms | 2.00 | 90% | 3.00 | 1.50 |"


def test_instructions_are_counted_along_the_shortest_path_with_the_most_arithmetic():
    def count(*lines):
        text = "\n".join(each if each[0] == "." else f"  /*0010*/  {each} ;" for each in lines)
        return disassembly.executed_instructions(text)

    edge, whole = ["ISETP.GE P1, R0, R1", "FSEL R2, R3", "FADD R2, R3", "BRA `(.L_x_2)"], ["FADD R2, R3"]
    assert count("@P0 EXIT", "@P1 BRA `(.L_x_1)", *edge, ".L_x_1:", *whole, ".L_x_2:", "EXIT") == 4
    assert count(".L_x_1:", "FADD R2, R3", "@P0 BRA `(.L_x_1)", "EXIT") is None
