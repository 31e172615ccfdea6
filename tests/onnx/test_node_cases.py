"""ONNX's own node tests, which the installed onnx package generates."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tedsl.lang.evaluate import evaluate
from tedsl.onnx import Backend, UnsupportedError, from_onnx
from tedsl.onnx._graph import CONVERTERS
from tests.ops.harness import exhaustive

LOSSES = ("test_nllloss_", "test_sce_", "test_softmax_", "test_logsoftmax_")
SHARDS = 8


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def loss_cases():
    return [case for case in all_cases() if case.name.startswith(LOSSES)]


def other_cases():
    return [
        case for case in all_cases() if not case.name.startswith(LOSSES) and Backend.is_compatible(case.model)
    ]


def arrays(values):
    return [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values
    ]


def passes(case, run):
    inputs, expected = map(arrays, case.data_sets[0])
    results = run(case.model, dict(zip((each.name for each in case.model.graph.input), inputs, strict=True)))
    return all(
        (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        and np.allclose(
            result.astype("float64"),
            wanted.astype("float64"),
            # ONNX's own runner allows bfloat16 this much.
            rtol=max(case.rtol, 2**-6 if wanted.dtype.name == "bfloat16" else 0),
            atol=case.atol,
            equal_nan=True,
        )
        for result, wanted in zip(results, expected, strict=True)
    )


def by_reference(model, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, inputs)


def by_evaluator(model, inputs, values=None):
    imported = from_onnx(model, values=values)
    feed = {tensor: inputs[name] for name, tensor in imported.inputs.items()}
    feed |= {imported.parameters[name]: x for name, x in imported.arrays.items()}
    return evaluate(list(imported.outputs.values()), feed)


def failures(cases, run):
    """An expanded form is excused if ONNX's reference evaluator fails it too."""
    assert cases
    failed = [case for case in cases if not passes(case, run)]
    return [case.name for case in failed if "_expanded" not in case.name or passes(case, by_reference)]


def test_every_loss_and_softmax_case_imports_to_the_right_expressions():
    assert failures(loss_cases(), by_evaluator) == []


def test_a_sample_of_the_loss_and_softmax_cases_passes_as_kernels(target):
    assert failures(loss_cases()[::23], functools.partial(Backend.run_model, target=target)) == []


def test_every_converter_passes_one_of_its_cases():
    firsts = {}
    for case in sorted(all_cases(), key=lambda case: len(case.model.graph.node)):
        new = {node.op_type for node in case.model.graph.node} & set(CONVERTERS) - set(firsts)
        if new and Backend.is_compatible(case.model):
            firsts |= dict.fromkeys(new, case)

    def with_small_inputs_fixed(model, inputs):
        return by_evaluator(model, inputs, {name: x for name, x in inputs.items() if x.size <= 16})

    assert set(firsts) == set(CONVERTERS)
    assert failures(list(firsts.values()), with_small_inputs_fixed) == []


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_loss_and_softmax_case_passes_as_a_kernel(shard, target):
    assert failures(loss_cases()[shard::SHARDS], functools.partial(Backend.run_model, target=target)) == []


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_other_case_passes_as_a_kernel_or_is_refused(shard):
    cases, failed, refused = other_cases()[shard::SHARDS], [], 0
    for case in cases:
        try:
            failed += failures([case], Backend.run_model)
        except UnsupportedError:
            refused += 1
    assert failed == []
    assert refused < len(cases) / 5
