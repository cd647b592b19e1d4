"""Examples to look at: what masking does to a chunk, and what the model puts in a gap."""

from typing import Any

import numpy as np
import torch

from nawah_lib.pretrain.data import Data, make_data, open_bins
from nawah_lib.pretrain.job import MaskedJob
from nawah_lib.pretrain.masking import Ids, mask_tokens
from nawah_lib.pretrain.recipes import choose_recipe
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.tokenizer.folder import load_tokenizer
from nawah_lib.training.blocked import IGNORE

FILL_COLUMNS = ("language", "text", "hidden", "guesses", "first_guess_probability")
# (before, the word to hide, after). Other languages get a piece of their own held-out text.
_SENTENCES = {
    "ar": [
        ("تقع المدينة", " في", " شمال البلاد على ساحل البحر."),
        ("فاز الفريق ببطولة كرة", " القدم", " في العام الماضي."),
    ],
    "en": [
        ("The city is one", " of", " the oldest in the world."),
        ("The team won the game for the first", " time", " in ten years."),
    ],
}
_SHOWN_TOKENS = 24


def _first_chunk(data: Data, language: str) -> Ids | None:
    stream = data.stream
    chunks = np.concatenate([stream.held_out, stream.training[:4096]])
    own = chunks[stream.language_of(chunks) == stream.languages.index(language)]
    return stream.read(own[:1])[0, :_SHOWN_TOKENS] if len(own) else None


def masking_examples(settings: PretrainSettings) -> list[dict[str, str]]:
    """Return the start of a chunk of each language, as it is and as the model sees it."""
    data = make_data(settings, open_bins(settings))
    tokenizer, rng = load_tokenizer(str(data.tokenizer_dir)), np.random.default_rng(settings.seed)
    rows = []
    for language in data.stream.languages:
        if (chunk := _first_chunk(data, language)) is not None:
            masked, _ = mask_tokens(chunk, choose_recipe(settings).mask_rate, data.vocabulary, rng)
            texts = tokenizer.decode_batch([chunk.tolist(), masked.tolist()], False)
            rows.append({"language": language, "text": texts[0], "the model sees": texts[1]})
    return rows


@torch.no_grad()
def fill_examples(job: MaskedJob) -> list[dict[str, Any]]:
    """Hide one token in a few sentences of each language, and return the model's five guesses."""
    data, specials = job.data, job.data.vocabulary.specials
    tokenizer, rows = load_tokenizer(str(data.tokenizer_dir)), []
    for language in data.stream.languages:
        gaps = []
        for parts in _SENTENCES.get(language, []):
            before, word, after = (tokenizer.encode(p, add_special_tokens=False).ids for p in parts)
            gaps.append(([specials.bos, *before, *word, *after, specials.eos], 1 + len(before)))
        if not gaps and (chunk := _first_chunk(data, language)) is not None:
            gaps.append((chunk.tolist(), len(chunk) // 2))
        for tokens, place in gaps:
            ids, labels = np.array([tokens]), np.full((1, len(tokens)), IGNORE)
            labels[0, place], ids[0, place] = tokens[place], specials.mask
            best = job.logits(ids, labels)[0].softmax(0).topk(5)
            words = tokenizer.decode_batch(
                [[one] for one in (tokens[place], *best.indices.tolist())]
            )
            text = f"{tokenizer.decode(tokens[:place])} ___{tokenizer.decode(tokens[place + 1 :])}"
            guesses = " | ".join(word.strip() or repr(word) for word in words[1:])
            values = language, text, words[0].strip(), guesses, round(best.values[0].item(), 4)
            rows.append(dict(zip(FILL_COLUMNS, values, strict=True)))
    return rows
