"""Turn users' text, and their prompts with answers, into training and held-out examples."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nawah_lib.corpus.options import find_key
from nawah_lib.corpus.read import corpus_files, documents, no_documents, records
from nawah_lib.corpus.spans import survey
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.stages.lora_probe.settings import FinetuneSettings

_OTHER_ANSWER_KEYS = ("completion", "response")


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


def load_examples(
    patterns: Sequence[str], settings: FinetuneSettings, vocabulary: Vocabulary
) -> Examples:
    """Read the data, and hold out `valid_data`, or else up to a tenth of it.

    Whole documents and pairs are held out, and their exact copies are not trained on.
    """
    random = np.random.default_rng(settings.seed)
    items = _read(patterns, settings, vocabulary)
    items = [items[index] for index in random.permutation(len(items))]
    if settings.valid_data:
        held = _read(settings.valid_data, settings, vocabulary)
        held, _ = _take([held[i] for i in random.permutation(len(held))], settings.holdout_tokens)
    else:
        tenth = max(2, sum(len(item.ids) for item in items) // 10)
        held, rest = _take(items, min(settings.holdout_tokens, tenth))
        if {item.ids.tobytes() for item in rest} - {item.ids.tobytes() for item in held}:
            items = rest
        else:
            held = []
            warn("There is too little data to hold any out, so there is no held-out loss.")
    copies = {item.ids.tobytes() for item in held}
    kept = [item for item in items if item.ids.tobytes() not in copies]
    if not kept:
        raise InputError(f"{patterns[0]}: all of it is in valid_data too. Keep the two apart.")
    if len(kept) < len(items):
        warn(f"{len(items) - len(kept):,} copies of held-out examples are left out of training.")
    length = settings.seq_len
    return Examples(_sequences(kept, length), _sequences(held, length), (held or kept)[:2])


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


def _read(
    patterns: Sequence[str], settings: FinetuneSettings, vocabulary: Vocabulary
) -> list[Example]:
    files, limit = corpus_files(patterns), settings.seq_len + 1
    items: list[Example] = []
    drops: Counter[str] = Counter()
    tokens = cut = 0
    for prompt, text in (item for file in files for item in _items(file, settings, drops)):
        if tokens >= settings.max_tokens:
            warn(f"Only the first {tokens:,} tokens of {files[0]} are used. Raise max_tokens.")
            break
        if prompt is None:
            ids, scored = [*vocabulary.encode(text), vocabulary.eos], 1
        else:
            ids = vocabulary.encode_prompt(prompt, settings.chat_template)
            if (scored := len(ids)) >= limit:
                drops["with a prompt longer than seq_len"] += 1
                continue
            ids += [*vocabulary.encode(text, bos=False), vocabulary.eos]
            cut += len(ids) > limit
            ids = ids[:limit]
        items.append(Example(np.array(ids, np.int32), scored, prompt))
        tokens += len(ids)
    if not items:
        if any("seq_len" in reason for reason in drops):
            raise InputError(f"{files[0]}: every prompt fills all of seq_len. Raise seq_len.")
        raise no_documents(files, drops)
    del drops["empty"]  # Blank lines
    if drops:
        warn("Records left out: " + ", ".join(f"{n:,} {why}" for why, n in drops.items()) + ".")
    if cut:
        warn(f"{cut:,} answers are cut short at seq_len {settings.seq_len}. Raise it to keep them.")
    return items


def _items(
    file: str, settings: FinetuneSettings, drops: Counter[str]
) -> Iterator[tuple[str | None, str]]:
    """Yield (prompt, answer) if a file's first record has a prompt, and else (None, text)."""
    by_prompt = settings.replace(text_key=settings.prompt_key)  # That is how a header is found.
    if not _holds_pairs(file, by_prompt):
        try:
            yield from ((None, text) for text in documents(file, settings, drops))
        except InputError as error:
            if "no field" not in str(error):
                raise
            hint = "For prompts with answers, set prompt_key and answer_key."
            raise InputError(f"{error} {hint}") from None
        return
    for line, record in records(file, by_prompt):
        try:
            answer_keys = settings.answer_key, *_OTHER_ANSWER_KEYS
            yield (
                _field(record, "prompt", settings.prompt_key),
                _field(record, "answer", *answer_keys),
            )
        except InputError as error:
            if settings.on_error == "fail":
                remedy = "Mend it, or set on_error to skip."
                raise InputError(f"{file}, line {line}: {error} {remedy}") from None
            drops["without a prompt or an answer"] += 1


def _holds_pairs(file: str, by_prompt: FinetuneSettings) -> bool:
    if survey(file, by_prompt).kind == "text":
        return False
    try:
        _, first = next(records(file, by_prompt), (0, {}))
    except InputError:  # Reading it as text says what is wrong.
        return False
    return find_key(first, by_prompt.prompt_key) is not None


def _field(record: dict[str, Any], what: str, *keys: str) -> str:
    key = next(filter(None, (find_key(record, key) for key in keys)), None)
    if key is None:
        raise InputError(f"no field {keys[0]!r} (set by {what}_key); found {list(record)[:20]}.")
    value = record[key]
    if type(value) in (int, float) and value == value:
        return str(value)
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"the {what} is {repr(value)[:40]}, and must be some text.")
    if re.search("[\ud800-\udfff]", value):
        raise InputError(f"the {what} holds half of a surrogate pair, which is no character.")
    return value
