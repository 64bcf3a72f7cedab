"""transformers, the independent implementation that the tests compare with."""

import pytest

from accuracy import PROMPTS


def import_transformers():
    reason = "needs torch and transformers: run `make setup-reference`"
    pytest.importorskip("torch", reason=reason)
    return pytest.importorskip("transformers", reason=reason)


def load_reference(folder, auto_class="AutoModelForCausalLM"):
    """In float32. transformers reads the files itself, and must find just what it expects."""
    transformers = import_transformers()
    import torch

    torch.set_num_threads(1)  # on a busy machine, its threads spend minutes waiting for each other
    model, loading = getattr(transformers, auto_class).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    # An n-gram table's hash is derived if it is not stored.
    derived = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
    missing = [key for key in loading["missing_keys"] if not key.endswith(derived)]
    assert not any((loading | {"missing_keys": missing}).values()), loading
    return model


def reference_model(folder, change=None):
    """A function from tokens to their logits."""
    model = load_reference(folder)
    if change:
        change(model)
    import torch

    @torch.inference_mode()
    def forward(tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    return forward


def reference_logits(folder, prompts=PROMPTS):
    return list(map(reference_model(folder), prompts))


def reference_tokenizer(folder):
    """On tokenizer.json as it is; AutoTokenizer would rebuild parts of it by the class's name."""
    return import_transformers().TokenizersBackend.from_pretrained(folder)
