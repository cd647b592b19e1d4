"""Small examples for the notebook to show."""

import pandas as pd
import torch

from nawah_lib import ngram
from nawah_lib.stages.ngram.settings import NGramSettings
from nawah_lib.stages.pretrain.data import tokenizer_folder
from nawah_lib.tokenizer.folder import load_tokenizer, special_ids, vocabulary_size


def addresses(settings: NGramSettings) -> pd.DataFrame:
    """Return the last sentence's tokens with their ids, canonical ids and rows."""
    folder = tokenizer_folder(settings.pretraining(settings.seed))
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.encode([*settings.shown_sentences.values()][-1], add_special_tokens=False).ids
    canonical = ngram.canonical_token_ids(tokenizer, vocabulary_size(tokenizer))[ids]
    layout = settings.layout(special_ids(folder).bos)
    heads = settings.heads_per_order
    names = [f"{order}-gram, head {n % heads + 1}" for n, order in enumerate(layout.table_orders)]
    tokens = [tokenizer.decode([token]).replace(" ", "␣") for token in ids]
    table = pd.DataFrame({"token": tokens, "id": ids, "canonical id": canonical.tolist()})
    return table.join(
        pd.DataFrame(ngram.ngram_row_indices(canonical, layout).numpy(), columns=names)
    )


@torch.no_grad()
def serve(settings: NGramSettings) -> str:
    """Load the finished stage's model, and compare reading token by token with one full pass."""
    model = ngram.load_memory_model(settings.folder)
    if "causal" not in settings.models:
        return f"Loaded a {type(model).__name__} with its memory. Only a causal model generates."
    text = [*settings.shown_sentences.values()][-1]
    tokens = load_tokenizer(settings.folder).encode(text, add_special_tokens=False).ids
    ids, cache, logits = torch.tensor([[model.config.bos_token_id, *tokens]]), None, []
    for token in ids.split(1, dim=1):
        output = model(token, cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits)
    difference = (torch.cat(logits, dim=1) - model(ids).logits).abs().max()
    return f"Over {ids.shape[1]} tokens, the two differ by at most {difference:.1e}."
