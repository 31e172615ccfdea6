"""Products that the default schedule hands to cuBLAS. Small whole numbers make every sum exact."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tedsl as te
from tedsl import nn, ops
from tedsl.codegen.cuda.program import Product, steps_of, workspace_layout
from tedsl.driver.packaging import package
from tedsl.ir.dtypes import numpy_dtype
from tedsl.runtime.cuda.emulator.module import EmulatorFault
from tedsl.runtime.cuda.kernel import CudaKernel
from tedsl.target import parse_target
from tests.codegen.cuda.building import EMULATED, spread
from tests.devices import CUDA
from tests.schedules.templates.knobs import Preferring

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error")]
TARGET = f"{CUDA} -libs=cublas"


def compiled(function, *arrays, shapes=None, target=TARGET, budget=4096, **knobs):
    shapes = shapes or [each.shape for each in arrays]
    inputs = [te.placeholder(shape, each.dtype.name) for shape, each in zip(shapes, arrays, strict=True)]
    program = te.jit(function, target=target, memory_budget=budget if "chunk" in knobs else None).program(
        *inputs
    )
    return te.build(
        program.schedule(Preferring({"library": True, "cut": "0", "online_and_sum_picks": False} | knobs)),
        program.args,
        target,
    )


def calls(kernel):
    return [step for step in steps_of(kernel.program.steps) if isinstance(step, Product)]


def numbers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(numpy_dtype(dtype))


def assert_rounds(result, exact):
    assert_array_equal(result.astype("float64"), exact.astype(result.dtype).astype("float64"))


@pytest.mark.parametrize(
    ("subscripts", "dtype"),
    [
        ("ik,kj->ij", "float32"),
        ("ik,jk->ij", "bfloat16"),
        ("ki,kj->ij", "float16"),
        ("ki,jk->ji", "float64"),
        ("bik,bkj->bij", "bfloat16"),
        ("ibk,bjk->bji", "float32"),
        ("bik,jk->bij", "float32"),
        ("bki,bkj->ij", "float32"),
        ("abik,abkj->baij", None),
        ("ikb,kjb->ijb", None),
    ],
)
def test_a_product_is_one_call_if_its_tensors_are_batches_of_matrices(subscripts, dtype):
    sizes = {"a": 2, "b": 3, "i": 19, "j": 24, "k": 37}
    terms = subscripts.partition("->")[0].split(",")
    a, b = (numbers(*(sizes[axis] for axis in term), dtype=dtype or "float32") for term in terms)
    kernel = compiled(lambda a, b: ops.einsum(subscripts, a, b), a, b)
    assert len(calls(kernel)) == bool(dtype)
    assert_rounds(kernel(a, b), np.einsum(subscripts, a.astype("float64"), b.astype("float64")))


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a[0, 0, 3:, 5:] @ b[0, :-5, 1:],
        lambda a, b: a[0, 0] @ a[0, 0].T,
        lambda a, b: (a[0] @ b)[1:, :-1, 2:] * 2,
    ],
)
def test_slices_of_the_factors_and_of_the_result_become_offsets_and_strides(formula):
    a, b = numbers(2, 3, 20, 30), numbers(3, 30, 17)
    kernel = compiled(formula, a, b)
    assert calls(kernel)
    assert_array_equal(kernel(a, b), formula(a, b))


@pytest.mark.parametrize("key", [np.s_[:, 1:, :-1], np.s_[..., 3], np.s_[:, :, 4]])
def test_a_product_that_a_slice_leaves_no_matrix_of_is_still_right(key):
    a, b = numbers(2, 3, 20, 30), numbers(30, 17)
    assert_array_equal(compiled(lambda a, b: (a @ b)[key] * 2, a, b)(a, b), (a @ b)[key] * 2)


def test_one_kernel_serves_every_size_and_an_empty_sum_is_zero():
    m, n, k = (te.var(name) for name in "mnk")
    kernel = compiled(lambda a, b: a @ b, numbers(1, 1), numbers(1, 1), shapes=[(m, k), (k, n)])
    for rows, columns, depth in (1, 1, 1), (31, 1, 7), (1, 9, 5), (5, 13, 1), (7, 3, 0), (0, 4, 4):
        a, b, result = numbers(rows, depth), numbers(depth, columns), np.full((rows, columns), 7, "float32")
        assert_array_equal(kernel(a, b, result), a @ b)


def output_layer(rows, width, classes, dtype="bfloat16"):
    random = np.random.default_rng(0)
    labels = random.integers(0, classes, rows)
    hidden, weight = random.standard_normal((rows, width)), random.standard_normal((classes, width)) / 4
    labels[::5], hidden[::5] = -100, np.nan
    return hidden.astype(numpy_dtype(dtype)), weight.astype(numpy_dtype(dtype)), labels


def assert_loss_and_gradients(results, hidden, weight, labels):
    h, w = (torch.tensor(np.nan_to_num(x.astype("float64")), requires_grad=True) for x in (hidden, weight))
    loss = torch.nn.functional.cross_entropy(h @ w.T, torch.tensor(labels), reduction="sum")
    for result, expected in zip(results, (loss.detach(), *torch.autograd.grad(loss, (h, w))), strict=True):
        assert np.linalg.norm(result.astype("float64") - expected.numpy()) <= 2**-8 * expected.norm()


SUMMED = te.value_and_grad(lambda h, w, t: nn.linear_cross_entropy(h, w, t, reduction="sum"), (0, 1))


@pytest.mark.parametrize("library", [True, False])
def test_an_output_layer_has_all_three_products_on_tensor_cores_and_ignores_what_it_should(library):
    shapes = [(te.var("rows"), 24), (259, 24)]
    kernel = compiled(
        SUMMED, *output_layer(1, 24, 259), shapes=[*shapes, shapes[0][:1]], chunk=128, library=library
    )
    assert (len(calls(kernel)), kernel.get_source().count("mma_bfloat16(&") >= 3) == (
        3 * library,
        not library,
    )
    for rows in 150, 0:
        arrays = output_layer(rows, 24, 259)
        assert_loss_and_gradients(kernel(*arrays), *arrays)


def test_the_matrices_of_a_chunk_have_aligned_rows():
    kernel = compiled(SUMMED, *output_layer(150, 24, 259), chunk=128)
    matrices = [each for call in calls(kernel) for each in (call.result, call.left, call.right)]
    assert {max(each.strides) for each in matrices} == {24, 320}


def test_a_chunk_lives_in_the_gradient_that_is_written_after_it():
    arrays = output_layer(330, 300, 320)
    kernel = compiled(SUMMED, *arrays, budget=400_000, chunk=128)
    assert_loss_and_gradients(kernel(*arrays), *arrays)
    number, placed = next((k, each) for k, each in enumerate(kernel.program.workspace) if each.inside)
    assert kernel.signature.parameters[placed.inside[0]].shape == (320, 300)

    # The hidden states' gradient is written while chunks are in use, and the emulator must notice.
    workspace = list(kernel.program.workspace)
    workspace[number] = placed._replace(inside=(placed.inside[0] - 1, 0))
    wrong = CudaKernel(package(kernel.program._replace(workspace=tuple(workspace)), parse_target(EMULATED)))
    results = [np.full_like(each, np.nan) for each in kernel(*arrays)]
    with pytest.raises((EmulatorFault, AssertionError)):
        assert_loss_and_gradients(wrong(*arrays, *results), *arrays)


def test_a_large_output_layer_needs_little_beyond_its_float32_weight_gradient():
    inputs = [te.placeholder(*each) for each in (((8192, 4096), "bfloat16"), ((128256, 4096), "bfloat16"))]
    step = te.jit(SUMMED, target=f"{EMULATED} -libs=cublas")
    kernel = step.program(*inputs, te.placeholder((8192,), "int64")).build()
    assert len(calls(kernel)) == 3
    assert workspace_layout(kernel.program, ())[1] <= 128256 * 4096 * 4 + 256e6


def test_a_small_product_and_a_target_without_the_library_make_no_call():
    for size, target in (64, f"{EMULATED} -libs=cublas"), (1024, EMULATED):
        x = numbers(size, size)
        assert not calls(te.jit(lambda a, b: a @ b, target=target).program(x, x).build())


def test_a_call_survives_export_and_a_c_launcher_is_refused(tmp_path):
    a, b = numbers(20, 30), numbers(30, 17)
    kernel = compiled(lambda a, b: a @ b, a, b)
    assert_array_equal(te.load(*kernel.export(tmp_path / "product.tedsl"))(a, b), a @ b)
    with pytest.raises(te.TargetError, match=r"calls cuBLAS.*without -libs"):
        kernel.export(tmp_path / "product.cu")


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ("target", '"cuda -libs=cublas"'),
        ("order", "innermost loops must be those of the sum"),
        ("bound", "no loop around it or in it may be bound"),
        ("fused", "does not step evenly"),
        ("formula", "products of two tensors"),
        ("backwards", "runs backwards through 'a'"),
        ("window", "rows in 'a' overlap"),
    ],
)
def test_loops_that_are_no_call_are_refused_with_the_reason(mistake, reason):
    a, b, k = te.placeholder((8, 16), name="a"), te.placeholder((9, 10)), te.reduce_axis((0, 9))
    term = {
        "formula": lambda i, j: a[i, k] + b[k, j],
        "backwards": lambda i, j: a[7 - i, k] * b[k, j],
        "window": lambda i, j: a[0, i + k] * b[k, j],
    }.get(mistake, lambda i, j: a[i, k] * b[k, j])
    c = te.compute((8, 10), lambda i, j: te.sum(term(i, j), axis=k), name="c")
    s = te.create_schedule(c)
    if mistake == "order":
        s[c].reorder(k, *c.op.axis)
    elif mistake == "bound":
        spread(s[c])
    elif mistake == "fused":
        s[c].fuse(*c.op.axis)
    s[c].tensorize(s[c].leaf_iter_vars[0], "cublas.gemm")
    with pytest.raises(te.ScheduleError, match=f"cannot tensorize 'c' with cublas.gemm: .*{reason}"):
        te.build(s, [a, b, c], CUDA if mistake == "target" else TARGET)
