"""The emulator's loads end at once, so only machine code shows a read that outlives its barrier."""

import re

import pytest

import tedsl as te
from tedsl.codegen.cuda.nvrtc import compile_cuda

INSTRUCTION = re.compile(r"/\*\w+\*/\s+(?:@\S+\s+)?([\w.]+).*;\s+/\* \w+ \*/\s+/\* (\w+) \*/")


@pytest.mark.parametrize(
    ("classes", "dtype"), [(32000, "bfloat16"), (50257, "bfloat16"), (128256, "float32")]
)
def test_a_thread_arrives_only_after_its_reads_of_other_blocks_have_returned(classes, dtype):
    from benchmarks.gpu.disassembly import disassemble  # `make gpu` collects this file without its tools.

    step = te.jit(te.value_and_grad(te.nn.softmax_cross_entropy), target="cuda -arch=sm_90")
    kernel = step.program(te.placeholder((4096, classes), dtype), te.placeholder((4096,), "int64")).build()
    (launch,) = (each for each in kernel.program.steps if each.cluster[0] > 1)
    text = disassemble(compile_cuda(kernel.get_source(), 90).cubin, launch.kernel, "-hex")
    pending, reads, arrivals = 0, 0, []
    for opcode, upper_half in INSTRUCTION.findall(text):
        # On sm_90, bits 110 to 112 name the scoreboard that a load sets, and 116 to 121 those waited for.
        sets, waits = int(upper_half, 16) >> 46 & 7, int(upper_half, 16) >> 52 & 63
        pending = 0 if opcode.startswith("MEMBAR") else pending & ~waits
        if opcode.partition(".")[0] == "LD":
            pending, reads = pending | 1 << sets, reads + 1
        elif opcode == "UCGABAR_ARV":
            arrivals.append(pending)
    assert reads
    assert set(arrivals) == {0}
