"""Turn users' text, and their prompts with answers, into training and held-out examples."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.overlap import Leaks, leaks_in_texts
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import corpus_files, documents, no_documents, records
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.errors import InputError, warn

_OTHER_ANSWER_KEYS = ("completion", "response")
_RECORDS_TO_DECIDE = 20  # Whether a file holds text, or prompts with answers
_LONG_PROMPT = "with a prompt longer than seq_len"
_NO_LEAKS = Leaks(np.zeros(0, bool))


class Example(NamedTuple):
    """Token ids, of which those from `scored` on count in the loss."""

    ids: NDArray[np.int32]
    scored: int = 1
    prompt: str | None = None  # None for plain text


@dataclass(frozen=True)
class Examples:
    """Sequences of at most `seq_len` + 1 ids. `openings` are held-out prompts or texts, whole."""

    train: list[Example]
    held_out: list[Example]
    openings: list[Example]
    leaks: Leaks = _NO_LEAKS  # For each token that was held out, before any was left out
    copies: int = 0  # Of held-out examples, left out of training


def read_examples(
    patterns: Sequence[str],
    vocabulary: Vocabulary,
    options: ReadOptions | None = None,
    *,
    prompt_key: str = "prompt",
    answer_key: str = "answer",
    chat_template: bool = True,
    seq_len: int = 128,
    max_tokens: int = 20_000_000,
) -> list[Example]:
    """Return whole documents, and prompts with their answers, which are cut at `seq_len`."""
    files, limit, options = corpus_files(patterns), seq_len + 1, options or ReadOptions()
    items: list[Example] = []
    drops: Counter[str] = Counter()
    tokens = cut = 0
    texts = (one for file in files for one in _texts(file, options, prompt_key, answer_key, drops))
    for prompt, text in texts:
        if tokens >= max_tokens:
            warn(f"Only the first {tokens:,} tokens of {files[0]} are used. Raise max_tokens.")
            break
        if prompt is None:
            ids, scored = [*vocabulary.encode(text), vocabulary.eos], 1
        else:
            ids = vocabulary.encode_prompt(prompt, chat_template)
            if (scored := len(ids)) >= limit:
                drops[_LONG_PROMPT] += 1
                continue
            ids += [*vocabulary.encode(text, bos=False), vocabulary.eos]
            cut += len(ids) > limit
            ids = ids[:limit]
        items.append(Example(np.array(ids, np.int32), scored, prompt))
        tokens += len(ids)
    if not items:
        if drops[_LONG_PROMPT]:
            raise InputError(f"{files[0]}: every prompt fills all of seq_len. Raise seq_len.")
        raise no_documents(files, drops)
    del drops["empty"]  # Blank lines
    if drops["missing_text"] and any(item.prompt for item in items):
        drops["without a prompt or an answer"] = drops.pop("missing_text")
    if drops:
        warn("Records left out: " + ", ".join(f"{n:,} {why}" for why, n in drops.items()) + ".")
    if cut:
        warn(f"{cut:,} answers are cut short at seq_len {seq_len}. Raise it to keep them.")
    return items


def _texts(
    file: str, options: ReadOptions, prompt_key: str, answer_key: str, drops: Counter[str]
) -> Iterator[tuple[str | None, str]]:
    """Yield (prompt, answer) or (None, text): the first record that has either decides which."""
    keys = {"prompt": [prompt_key], "text": [options.text_key]}
    start = list(islice(records(file, options, keys=keys, plain=True), _RECORDS_TO_DECIDE))
    first = next((record for record in start if record.key(prompt_key, options.text_key)), None)
    if start and not first:
        raise InputError(
            f"{start[0].place}: no field {options.text_key!r} or {prompt_key!r}; found "
            f"{list(start[0].fields)[:20]}. For text set text_key, and for prompts with answers "
            "set prompt_key and answer_key."
        )
    if not (first and first.key(prompt_key)):
        yield from ((None, text) for text in documents(file, options, drops))
        return
    for record in records(file, options, keys=keys, drops=drops):
        with record.skippable():
            prompt = record.require("prompt", prompt_key)
            yield prompt, record.require("answer", answer_key, *_OTHER_ANSWER_KEYS)


def split_examples(
    items: list[Example],
    valid: list[Example] | None,
    vocabulary: Vocabulary,
    *,
    seq_len: int = 128,
    holdout_tokens: int = 1024,
    seed: int = 1234,
) -> Examples:
    """Hold out part of `valid`, or else up to a tenth of `items`, and cut both into sequences.

    Exact copies of what is held out are not trained on. What leaks all the same is left out of
    the score: always if the split is made here, and above a tenth if it is the user's.
    """
    random = np.random.default_rng(seed)
    items = [items[index] for index in random.permutation(len(items))]
    if valid:
        held, _ = _take([valid[i] for i in random.permutation(len(valid))], holdout_tokens)
        whole = held
    else:
        tenth = max(2, sum(len(item.ids) for item in items) // 10)
        held, rest = _take(items, min(holdout_tokens, tenth))
        whole = items[: len(held)]  # The last of them may have been cut, and its copies were not.
        if _without(rest, whole):
            items = rest
        else:
            held = whole = []
            warn("There is too little data to hold any out, so there is no held-out loss.")
    if not (kept := _without(items, whole)):
        raise InputError("All of train_data is in valid_data too. Keep the two apart.")
    if copies := len(items) - len(kept):
        warn(f"{copies:,} copies of held-out examples are left out of training.")
    leaked = _leaked(held, kept, vocabulary)
    leaks = Leaks(np.repeat(leaked, [len(item.ids) for item in held]))
    if leaks.too_many or not valid:
        held = [item for item, leak in zip(held, leaked, strict=True) if not leak]
    sequences = _sequences(kept, seq_len), _sequences(held, seq_len)
    return Examples(*sequences, (held or kept)[:2], leaks, copies)


def _without(items: list[Example], others: list[Example]) -> list[Example]:
    copies = {item.ids.tobytes() for item in others}
    return [item for item in items if item.ids.tobytes() not in copies]


def _leaked(held: list[Example], kept: list[Example], vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """Compare by words. A chat template, or an instruction that opens every prompt, is no leak."""
    if not held:
        return np.zeros(0, bool)
    prompts = [item.prompt for item in (*held, *kept) if item.prompt is not None]
    instruction = os.path.commonprefix(prompts).rpartition(" ")[0]

    def text(item: Example) -> str:
        if item.prompt is None:
            return vocabulary.decode(item.ids.tolist())
        answer = vocabulary.decode(item.ids[item.scored :].tolist())
        return f"{item.prompt.removeprefix(instruction)} {answer}"

    return leaks_in_texts(map(text, held), map(text, kept)).leaked


def _take(items: list[Example], tokens: int) -> tuple[list[Example], list[Example]]:
    """Split off the first items, of about so many tokens. A text much longer than that is cut."""
    taken = 0
    for index, item in enumerate(items):
        if taken >= tokens:
            return items[:index], items[index:]
        if item.prompt is None and len(item.ids) > 3 * max(2, tokens):
            cut = max(2, tokens - taken)
            head, tail = Example(item.ids[:cut]), Example(item.ids[cut:])
            return [*items[:index], head], [tail, *items[index + 1 :]]
        taken += len(item.ids)
    return items, []


def _sequences(items: list[Example], length: int) -> list[Example]:
    """Keep each pair alone. Join the texts, and cut them so that every next token counts once."""
    texts = [item.ids for item in items if item.prompt is None]
    stream = np.concatenate(texts) if texts else np.empty(0, np.int32)
    windows = [Example(stream[at : at + length + 1]) for at in range(0, len(stream) - 1, length)]
    return [item for item in items if item.prompt is not None] + windows
