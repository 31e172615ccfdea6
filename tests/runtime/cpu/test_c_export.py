import math
import shutil
import subprocess

import pytest

import tedsl as te
from tedsl.ir.signature import Parameter, Requirement, Signature
from tests.runtime.probes import N, flip_signs, probe, scaled_gather

PROGRAM = r"""
#include <stdio.h>
#include "gather.h"
#include "odd-names.h"

int main(void) {
    float x[] = {10, 20, 30}, y[2];
    int64_t t[] = {2, 0}, u[2];
    uint8_t flags[1];
    tedsl_error error;
    tedsl_set_num_threads(2);
    int status = gather_run(x, t, 0.5, y, u, 2, 3, NULL);
    printf("%d %g %g\n", status, y[0], y[1]);
    t[1] = 7;
    status = gather_run(x, t, 0.5, y, u, 2, 3, &error);
    printf("%d %d %d\n", status == TEDSL_BAD_INDEX, (int)error.index, (int)error.position[0]);
    printf("%d\n", gather_run(x, t, 0.5, y, u, 2, 1, NULL) == TEDSL_BAD_ARGUMENT);
    for (int n = 0; n < 6; n++) printf("%d", odd_names_run(n, flags, flags, flags, NULL) == TEDSL_OK);
    return 0;
}
"""


@pytest.mark.parametrize(
    ("compiler", "target", "emulator"),
    [
        ("cc -x c", "llvm", ""),
        ("cc -x c++", "llvm", ""),
        ("aarch64-linux-gnu-gcc -static", "llvm -mtriple=aarch64-linux-gnu", "qemu-aarch64"),
    ],
)
def test_a_program_links_two_kernels_and_gets_results_and_errors(tmp_path, compiler, target, emulator):
    if not all(map(shutil.which, [compiler.split()[0], *emulator.split()])):
        pytest.skip(f"needs {compiler} {emulator}")
    arrays = [Parameter(name, "input", "bool", (1,)) for name in ("int", '*/ "é\n', "")]
    odd = Requirement(("==", ("%", ("-", N, 4), 3), 2), "shape", "(n - 4) % 3 must be 2")
    odd_names = Signature("*/", (Parameter("for", "size", "int64", (N,)), *arrays), ("for",), (odd,))
    probe(odd_names, "", target=target).export(tmp_path / "odd-names.o")
    assert scaled_gather(target).export(tmp_path / "gather.o") == [
        str(tmp_path / f"gather.{end}") for end in "oh"
    ]
    (tmp_path / "main.c").write_text(PROGRAM)
    command = f"{compiler} -Wall -Wextra -Werror main.c -x none gather.o odd-names.o -pthread -lm"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    output = subprocess.check_output([*emulator.split(), tmp_path / "a.out"], text=True, timeout=60)
    assert output.splitlines() == ["0 15 5", "1 7 1", "1", "100100"]


def test_the_pool_compiles_for_macos(tmp_path):
    flip_signs(target="llvm -mtriple=arm64-apple-darwin").export(tmp_path / "flip.o")
    code = (tmp_path / "flip.o").read_bytes()
    assert code.startswith(b"\xcf\xfa\xed\xfe") and b"pthread_create" in code


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_c_program_gets_the_right_loss(tmp_path):
    logits = te.placeholder((te.var("n"), 3), name="logits")
    labels = te.placeholder(logits.shape[:1], "int64", name="labels")
    loss = te.nn.softmax_cross_entropy(logits, labels, reduction="none")
    te.build(te.auto_schedule([loss]), [logits, labels, loss]).export(tmp_path / "loss.o")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "loss.h"
        int main(void) {
            float logits[] = {1, 2, 4, 0, -1, 3}, loss[2];
            int64_t labels[] = {0, -100};
            int status = loss_run(logits, labels, loss, 2, NULL);
            printf("%d %.5f %g", status, loss[0], loss[1] + 0.0);
        }""")
    subprocess.run(["cc", "main.c", "loss.o", "-pthread", "-lm"], cwd=tmp_path, check=True)
    expected = math.log(math.exp(1) + math.exp(2) + math.exp(4)) - 1
    assert subprocess.check_output(tmp_path / "a.out", text=True) == f"0 {expected:.5f} 0"
