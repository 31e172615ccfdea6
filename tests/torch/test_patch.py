"""A patched language model has the loss, the gradients and the logits of the model that it was."""

import copy
import inspect
import pickle
import pydoc_data.topics

import pytest
import torch

import tedsl.torch as T
from tedsl.torch import _logits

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


def loss_curve(model, tokens, folder, **options):
    pytest.importorskip("accelerate")
    import transformers

    labels = tokens.clone()
    labels[::3, 3:] = -100  # So that the batches of one step differ in their numbers of labels.
    arguments = transformers.TrainingArguments(
        folder,
        gradient_accumulation_steps=2,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        **options,
    )
    samples = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    curve = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return [*curve, trainer.evaluate(samples[:2])["eval_loss"]]


@pytest.fixture
def fused_losses(monkeypatch):
    calls, loss = [], _logits._loss
    monkeypatch.setattr(_logits, "_loss", lambda *args: calls.append(0) or loss(*args))
    return calls


@pytest.mark.filterwarnings("ignore")
def test_distilgpt2_trains_under_trainer_as_it_did(tmp_path, fused_losses):
    import transformers

    name, text = "distilbert/distilgpt2", " ".join(pydoc_data.topics.topics["while"].split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"][:96]).view(
        12, 8
    )
    plain = transformers.AutoModelForCausalLM.from_pretrained(name)
    ours, theirs = (loss_curve(each, tokens, tmp_path) for each in (T.patch(copy.deepcopy(plain)), plain))
    assert ours == pytest.approx(theirs, abs=1e-3) and len(fused_losses) == 7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"gradient_checkpointing": True}, {"bf16": True}], ids=str)
def test_lora_on_the_output_layer_trains_under_trainer(tmp_path, fused_losses, options):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], r=2, init_lora_weights=False
    )
    plain = peft.get_peft_model(model_of("llama"), adapters)
    tokens, patched = TOKENS.repeat(4, 1), T.patch(copy.deepcopy(plain))
    ours, theirs = (loss_curve(x, tokens, tmp_path, learning_rate=0.01, **options) for x in (patched, plain))
    assert ours == pytest.approx(theirs, abs=5e-2 if "bf16" in options else 1e-4) and len(fused_losses) == 5


def test_a_model_without_an_output_layer_is_refused():
    with pytest.raises(TypeError, match="this Linear has none"):
        T.patch(torch.nn.Linear(2, 2))
