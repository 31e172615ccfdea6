"""Products that are large enough for cuBLAS, through ``tedsl.torch``, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F

import tedsl as te
import tedsl.torch as T
from tedsl.codegen.cuda.program import Product, steps_of

pytestmark = pytest.mark.gpu


def layer(rows, dtype=torch.bfloat16, seed=0, width=256, classes=20011):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(rows, width, device="cuda"), torch.randn(classes, width, device="cuda") / 8
    labels = torch.randint(classes, (rows,), device="cuda")
    labels[::7] = -100
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels


def step(hidden, weight, labels):
    loss = T.linear_cross_entropy(hidden, weight, labels, reduction="sum")
    return loss.detach(), *torch.autograd.grad(loss, (hidden, weight))


def check(results, hidden, weight, labels, tolerance):
    h, w = (x.detach().double().requires_grad_() for x in (hidden, weight))
    loss = F.cross_entropy(h @ w.T, labels, reduction="sum")
    for result, expected in zip(results, (loss, *torch.autograd.grad(loss, (h, w))), strict=True):
        assert (result - expected).norm() <= tolerance * expected.norm()


def test_a_jitted_product_of_pytorchs_tensors_calls_cublas_and_float32_stays_float32():
    a, b = torch.randn(2, 1024, 1024, device="cuda")
    product = te.jit(lambda a, b: a @ b)
    assert [type(each) for each in steps_of(product.program(a, b).build().program.steps)] == [Product]
    expected = a.double() @ b.double()
    assert (product(a, b) - expected).norm() < 2e-6 * expected.norm()  # TF32 is off by 3e-4.


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 2**-8), (torch.float16, 2**-10), (torch.float32, 1e-5)], ids=str
)
def test_an_output_layer_is_right_as_its_batch_changes(dtype, tolerance):
    for rows in 2500, 1100, 3, 2048:
        arrays = layer(rows, dtype, classes=5003 if dtype is torch.float16 else 20011)
        check(step(*arrays), *arrays, tolerance)


def test_under_autocast_float32_weights_are_multiplied_in_bfloat16_and_the_loss_is_float32():
    hidden, weight, labels = layer(1500, torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        results = step(hidden, weight, labels)
    assert {each.dtype for each in results} == {torch.float32}
    rounded = hidden.bfloat16(), weight.bfloat16(), labels
    check(results, *rounded, 2**-8)
    h, w = (each.double() for each in rounded[:2])
    assert results[0].item() == pytest.approx(F.cross_entropy(h @ w.T, labels, reduction="sum").item(), 1e-5)


def test_an_output_layer_runs_on_a_side_stream_and_in_a_graph():
    arrays, graph, stream = layer(2500), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        check(step(*arrays), *arrays, 2**-8)
    with torch.cuda.graph(graph):
        results = step(*arrays)
    for tensor, values in zip(arrays, layer(2500, seed=1), strict=True):
        tensor.detach().copy_(values.detach())
    graph.replay()
    check(results, *arrays, 2**-8)
