"""What the two GPT-2 examples share: the model, and real text to feed it."""

import pydoc_data.topics

import torch
import transformers

MODEL = "distilbert/distilgpt2"


def load(small: bool) -> tuple[transformers.GPT2LMHeadModel, torch.Tensor]:
    """Return a model and many tokens. A small one is untrained, reads bytes, and needs no download."""
    text = "\n".join(pydoc_data.topics.topics.values())  # Python's language reference.
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    if small:
        config = transformers.GPT2Config(vocab_size=257, n_embd=32, n_layer=1, n_head=2)
        return transformers.GPT2LMHeadModel(config), torch.tensor(list(text[:100_000].encode()))
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()[:40_000]))["input_ids"]
    return transformers.GPT2LMHeadModel.from_pretrained(MODEL), torch.tensor(tokens)
