import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tedsl as te
import tedsl.torch as T
from tedsl import ops
from tedsl.torch._formulas import Formula

torch.manual_seed(0)
X, W = torch.randn(2, 4, 5, dtype=torch.float64)
LABELS = torch.tensor([1, -100, 0, 3])


def leaf(values=X):
    return values.clone().requires_grad_()


def expected_gradient(values=X):
    return torch.autograd.grad(F.cross_entropy(x := leaf(values), LABELS), x)[0]


@T.op
def statistics(pair, scale=1.0, *, axis):
    product = pair["x"] * pair["y"] * scale
    return {
        "spread": ops.logsumexp(product, axis),
        "rest": (ops.argmax(product, axis), ops.sum(ops.tanh(product))),
    }


FUNCTIONS = {
    "mean": lambda x, w: T.cross_entropy(x * w, LABELS, label_smoothing=0.1),
    "none": lambda x, w: T.cross_entropy(x, w.softmax(1), reduction="none"),
    "linear": lambda x, w: T.linear_cross_entropy(x, w, LABELS),
    "own": lambda x, w: (result := statistics({"x": x, "y": w}, 0.5, axis=1))["spread"] * result["rest"][1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives_match_finite_differences(name):
    assert torch.autograd.gradcheck(FUNCTIONS[name], (leaf(), leaf(W)))
    assert torch.autograd.gradgradcheck(FUNCTIONS[name], (leaf(), leaf(W)), fast_mode=True)


def test_a_retained_graph_gives_each_upstream_gradient_its_own_result():
    loss = T.cross_entropy(x := leaf(), LABELS)
    scales = 3.0, 1.0, 0.0
    results = [torch.autograd.grad(loss * scale, x, retain_graph=True)[0] for scale in scales]
    torch.testing.assert_close(results, [expected_gradient() * scale for scale in scales])
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_the_gradient_reaches_a_leaf_without_a_copy_and_the_logits_stay():
    loss = T.cross_entropy(x := leaf(), LABELS)
    address = loss.grad_fn.gradients[0].data_ptr()
    loss.backward()
    assert x.grad.data_ptr() == address
    assert torch.equal(x, X)


def test_transposed_logits_are_read_where_they_lie():
    batch, labels = torch.stack([X, W, X * W]), LABELS.repeat(3, 1)
    loss = T.cross_entropy((x := leaf(batch)).transpose(1, 2), labels)
    assert loss.grad_fn.saved_tensors[0].is_contiguous()
    assert loss.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()
    expected = F.cross_entropy((y := leaf(batch)).transpose(1, 2), labels)
    torch.testing.assert_close(
        *((each, torch.autograd.grad(each, v)) for each, v in ((loss, x), (expected, y)))
    )
    rotated = batch.permute(1, 2, 0)
    torch.testing.assert_close(
        T.l1_loss(rotated, W[..., None].expand(4, 5, 3), reduction="none"), (rotated - W[..., None]).abs()
    )


def test_one_tensor_in_two_places_gets_both_gradients():
    T.linear_cross_entropy(x := leaf(), x, LABELS).backward()
    F.cross_entropy((y := leaf()) @ y.T, LABELS).backward()
    torch.testing.assert_close(x.grad, y.grad)


def test_inplace_writes_the_gradient_over_the_logits_and_autograd_knows():
    logits = (x := leaf()) * 1
    loss = T.cross_entropy(logits, LABELS, inplace=True)
    loss.backward(retain_graph=True)
    torch.testing.assert_close([x.grad, logits.detach()], [expected_gradient()] * 2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        T.cross_entropy(leaf().tanh(), LABELS, inplace=True).backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_there_is_no_graph_and_nothing_is_overwritten(mode):
    x = leaf()
    with mode():
        loss = T.cross_entropy(x, LABELS, inplace=True)
    assert not loss.requires_grad
    torch.testing.assert_close([loss, x], [F.cross_entropy(X, LABELS), X])


def test_autocast_gives_a_float32_loss_from_half_logits():
    x = leaf(X.bfloat16())
    with torch.autocast("cpu"):
        loss, expected = T.cross_entropy(x, LABELS), F.cross_entropy(x, LABELS)
        mixed = T.linear_cross_entropy(x, W.float(), LABELS)
    loss.backward()
    torch.testing.assert_close([loss, mixed], [expected, F.cross_entropy(x.float() @ W.float().T, LABELS)])
    torch.testing.assert_close(x.grad, expected_gradient(x.detach().double()).bfloat16())
    assert T.cross_entropy(x, LABELS).dtype == torch.bfloat16


def test_a_loss_scale_saves_float16_gradients_from_underflow():
    logits = torch.tensor([[0, 0, 0, 0, 20.0]] * 4)
    (T.cross_entropy(x := leaf(logits.half()), LABELS) * 2.0**15).backward()
    expected = (expected_gradient(logits.double()) * 2**15).half()
    assert expected[0, 2] > 0
    torch.testing.assert_close(x.grad, expected, atol=1e-7, rtol=1e-3)


def test_under_checkpointing_no_gradient_is_kept_between_the_passes():
    loss = checkpoint(T.cross_entropy, x := leaf(), LABELS, use_reentrant=False)
    assert not hasattr(loss.grad_fn, "gradients")
    loss.backward()
    torch.testing.assert_close(x.grad, expected_gradient())


def test_function_transforms_give_pytorchs_results():
    def transformed(loss):
        each_row = torch.func.vmap(torch.func.grad(loss))(X, LABELS.clamp(min=0))
        return each_row, *torch.func.jvp(lambda x: loss(x, LABELS), (X,), (W,))

    torch.testing.assert_close(transformed(T.cross_entropy), transformed(F.cross_entropy))


def test_a_changing_float_compiles_nothing_new_unless_it_is_static(monkeypatch):
    formulas = []
    start = Formula.__init__
    monkeypatch.setattr(Formula, "__init__", lambda *args, **kwargs: formulas.append(start(*args, **kwargs)))
    power = T.op(lambda x, exponent: x * x if exponent == 2 else x, static_argnames="exponent")
    torch.testing.assert_close([power(X, 2.0), power(X, exponent=1.0)], [X * X, X])
    for delta in 0.1, 0.2, 0.3:
        torch.testing.assert_close(T.huber_loss(X, W, "sum", delta), F.huber_loss(X, W, "sum", delta))
    assert len(formulas) == 3


def test_an_operator_is_its_function_inside_tedsl():
    double = T.op(functools.partial(ops.multiply, 2))
    assert te.jit(lambda x: double(x) + 1)(X).equal(2 * X + 1)


def test_op_refuses_what_it_cannot_run():
    with pytest.raises(te.DTypeError, match=r"needs a torch\.Tensor"):
        T.op(ops.exp)(1.0)
    with pytest.raises(te.DTypeError, match="must return tedsl tensors"):
        T.op(lambda x: None)(X)


def test_vmap_over_no_samples_gives_no_results():
    assert torch.func.vmap(T.cross_entropy)(X[:0], LABELS[:0]).shape == (0,)
    assert torch.func.vmap(T.op(ops.exp), in_dims=1)(X[:, :0]).shape == (0, 4)


def test_an_operator_may_close_over_a_numpy_array_but_not_call_pytorch():
    weights = W.numpy()
    T.op(lambda x: ops.sum(x * weights))(x := leaf()).backward()
    torch.testing.assert_close(x.grad, W)
    with pytest.raises(te.DTypeError, match=r"PyTorch's exp cannot take a tedsl tensor.*tedsl\.ops"):
        T.op(lambda x: torch.exp(x))(X)
