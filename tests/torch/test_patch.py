"""A patched language model has the loss, the gradients and the logits of the model that it was."""

import copy
import inspect
import pickle

import pytest
import torch

import tedsl.torch as T

pytestmark = pytest.mark.slow
CLASSES = 53
TOKENS = torch.randint(CLASSES, (2, 6), generator=torch.Generator().manual_seed(0))


def model_of(kind="gpt2", **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 8, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=CLASSES, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.out_features = base, base.out_features
        self.down, self.up = torch.nn.Linear(8, 2, bias=False), torch.nn.Linear(2, CLASSES)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x)) * 0.5).to(x.dtype)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 4}),
        ("granite", {"logits_scaling": 3}),
    ],
)
def test_the_loss_needs_no_logits_and_they_can_still_be_read(kind, options):
    plain = model_of(kind, **options)
    if kind == "granite":
        plain.lm_head = Adapted(plain.lm_head)
    patched = copy.deepcopy(T.patch(copy.deepcopy(plain)))
    ours, theirs = (
        each(TOKENS, labels=TOKENS, num_items_in_batch=torch.tensor(7)) for each in (patched, plain)
    )
    assert ours.logits.shape == theirs.logits.shape and ours.logits.recipe.value is None
    results = [
        (out.loss, out.logits.clone(), gradients(model, out.loss + out.logits.square().mean()))
        for model, out in ((patched, ours), (plain, theirs))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_without_labels_nothing_changes():
    plain = model_of()
    patched = pickle.loads(pickle.dumps(T.patch(copy.deepcopy(plain))))
    assert inspect.signature(patched.forward) == inspect.signature(plain.forward)
    logits = patched(TOKENS).logits
    assert type(logits) is torch.Tensor and torch.equal(logits, plain(TOKENS).logits)


def test_skipped_logits_pass_a_gradient_through_a_custom_function():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.twice = 2 * x
            return x * x

        @staticmethod
        def backward(context, upstream):
            return upstream * context.twice

    models = model_of(), T.patch(model_of())
    results = [gradients(x, Square.apply(x(TOKENS, labels=TOKENS).logits / 2).mean()) for x in models]
    torch.testing.assert_close(*results)


def test_autocast_holds():
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (each(TOKENS, labels=TOKENS) for each in (T.patch(model_of()), model_of()))
    torch.testing.assert_close(ours.loss, theirs.loss, rtol=1e-2, atol=0)
    torch.testing.assert_close(ours.logits.clone(), theirs.logits)


def test_logits_are_not_computed_from_later_weights():
    model = T.patch(model_of())
    output = model(TOKENS, labels=TOKENS)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="before the optimiser's step"):
        output.logits.sum()


def test_a_model_without_an_output_layer_is_refused():
    with pytest.raises(TypeError, match="this Linear has none"):
        T.patch(torch.nn.Linear(2, 2))
