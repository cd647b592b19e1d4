"""Serve the model that 05_ngram saved."""

import torch

from nawah_lib import ngram
from nawah_lib.stages.ngram.settings import SENTENCES, NGramSettings
from nawah_lib.tokenizer.folder import load_tokenizer
from nawah_lib.training.compat import CACHE


@torch.no_grad()
def serve(settings: NGramSettings) -> str:
    """Load the finished stage's model, and compare reading token by token with one full pass."""
    model = ngram.load_memory_model(settings.folder)
    if "causal" not in settings.models:
        return f"Loaded a {type(model).__name__} with its memory. Only a causal model generates."
    text = [*(settings.sentences or SENTENCES).values()][-1]
    tokens = load_tokenizer(settings.folder).encode(text, add_special_tokens=False).ids
    ids, cache, logits = torch.tensor([[model.config.bos_token_id, *tokens]]), None, []
    for token in ids.split(1, dim=1):
        output = model(token, use_cache=True, **{CACHE: cache})
        cache = output[CACHE]
        logits.append(output.logits)
    difference = (torch.cat(logits, dim=1) - model(ids).logits).abs().max()
    return f"Over {ids.shape[1]} tokens, the two differ by at most {difference:.1e}."
