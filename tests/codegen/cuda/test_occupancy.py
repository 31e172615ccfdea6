"""The blocks that a kernel asks to share a multiprocessor with."""

import re

import tedsl as te
from tedsl.codegen.cuda.nvrtc import compile_cuda
from tedsl.codegen.cuda.occupancy import without_spills
from tests.codegen.cuda.building import automatic


def test_a_request_that_leaves_too_few_registers_is_lowered_until_nothing_spills():
    x = te.placeholder((4096, 16384), name="x")
    kernel = automatic([x], [te.ops.softmax(x)], "cuda -arch=sm_90")
    greedy = re.sub(r"__launch_bounds__\(256, \d+\)", "__launch_bounds__(256, 8)", kernel.get_source())
    (before,) = compile_cuda(greedy, 90).resources.values()
    (after,) = compile_cuda(without_spills(greedy, kernel.target), 90).resources.values()
    assert before.spill_bytes > after.spill_bytes == 0
    assert after.registers <= 128
