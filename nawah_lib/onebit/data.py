"""Turn users' text, and their chats, into training and held-out examples."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.overlap import Leaks, leaks_in_texts
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import Record, corpus_files, documents, records
from nawah_lib.corpus.spans import estimate_text_size
from nawah_lib.onebit.conversations import ChatReader
from nawah_lib.onebit.template import Turn
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.addresses import is_remote
from nawah_lib.runs.errors import InputError, warn

_LONG_PROMPT = "left out, with a prompt longer than seq_len. Raise seq_len"
_TRUNCATED = "answers truncated at seq_len"
_UNREAD = "or more records beyond max_tokens. Raise max_tokens"
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples, modulo 1, fill the interval evenly at any count.
_BYTES_PER_TOKEN = 4  # Of usual text. It decides only how often files are read.
_PHRASE = 8  # Words in a row that mark an instruction, if many prompts have them
_NO_LEAKS = Leaks(np.zeros(0, bool))


class Example(NamedTuple):
    """Token ids. Those from `scored` on count in the loss or, if that is a mask, those in it."""

    ids: NDArray[np.int32]
    scored: int | NDArray[np.bool_] = 1
    prompt: str | None = None  # What its first answer answers; None for plain text
    system: str | None = None  # Its chat's system prompt
    thinking: bool = False  # Whether its chat has a thought that is trained
    continues: bool = False  # Whether it is of the same chat as the example before it

    @property
    def mask(self) -> NDArray[np.bool_]:
        """Which ids count in the loss."""
        if isinstance(self.scored, np.ndarray):
            return self.scored
        return np.arange(len(self.ids)) >= self.scored


def marked(example: Example, vocabulary: Vocabulary, longest: int = 400) -> str:
    """Return an example's text with its trained tokens in ⟦ ⟧, and long stretches shortened."""
    pieces = []
    tokens = zip(example.mask.tolist(), example.ids.tolist(), strict=True)
    for trained, run in groupby(tokens, key=lambda token: token[0]):
        text = vocabulary.decode([token for _, token in run], special=True)
        if len(text) > longest:
            text = f"{text[: longest // 2]} … {text[-longest // 2 :]}"
        pieces.append(f"⟦{text}⟧" if trained else text)
    return "".join(pieces)


@dataclass(frozen=True)
class Examples:
    """Sequences of at most `seq_len` + 1 ids. `openings` are held-out prompts or texts, whole."""

    train: list[Example]
    held_out: list[Example]
    openings: list[Example]
    leaks: Leaks = _NO_LEAKS  # For each token that was held out, before any was left out
    copies: int = 0  # Of held-out examples, left out of training

    @property
    def has_chats(self) -> bool:
        """Whether any training sequence is a chat."""
        return any(item.prompt is not None for item in self.train)

    @property
    def system(self) -> str | None:
        """The system prompt of the training chats, if all have the same."""
        found = {example.system for example in self.train if example.prompt is not None}
        return found.pop() if len(found) == 1 else None

    @property
    def thinking(self) -> bool:
        """Whether at least half of the training chats have a thought."""
        chats = [x.thinking for x in self.train if x.prompt is not None and not x.continues]
        return 2 * sum(chats) >= len(chats) > 0

    def prompts(
        self, given: Sequence[str], vocabulary: Vocabulary, template: bool
    ) -> dict[str, list[int]]:
        """Return texts to generate from, with their ids: those `given`, or else the openings."""
        if not self.has_chats:
            starts = (vocabulary.decode(item.ids[:32].tolist()) for item in self.openings)
            texts = given or [" ".join(start.split()[:4]) for start in starts]
            return {text: vocabulary.encode(text) for text in texts if text}
        if not given:
            return {x.prompt: x.ids[: x.mask.argmax()].tolist() for x in self.openings if x.prompt}
        start = [Turn("system", self.system)] if self.system else []
        how = template, self.thinking
        return {x: vocabulary.encode_prompt([*start, Turn("user", x)], *how) for x in given}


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
    parse_special: bool = False,
    data_kind: str = "auto",
    counts: Counter[str] | None = None,
) -> list[Example]:
    """Return whole documents, and chats, which are truncated at `seq_len`.

    `data_kind` is text, chat, or auto to go by each file's first record. Beyond `max_tokens`,
    local files are sampled throughout. What is left out or truncated is added to `counts`.
    """
    options = options or ReadOptions()
    files = corpus_files(patterns, options)
    reader, drops = ChatReader(prompt_key, answer_key, options.text_key), Counter[str]()

    def encode(content: str | Record) -> Iterator[Example]:
        if isinstance(content, str):
            ids = vocabulary.encode(content, parse_special=parse_special)
            ids += [] if parse_special and ids[-1:] == [vocabulary.eos] else [vocabulary.eos]
            yield Example(np.array(ids, np.int32))
            return
        with content.skippable():
            if not (turns := reader.turns(content)):
                drops["marked as not for training"] += 1
                return
            try:
                sequences = list(vocabulary.encode_chat(turns, chat_template, seq_len + 1))
            except InputError as error:
                raise InputError(f"{content.place} does not fit {error}") from error
            yield from _chat_examples(turns, sequences, seq_len + 1, drops)

    read = partial(_contents, options=options, reader=reader, kind=data_kind, drops=drops)
    encoded, tokens, spelled = {}, 0, 0
    for place, content in _spread(files, read, max_tokens * _BYTES_PER_TOKEN, drops):
        if tokens >= max_tokens:
            break
        if isinstance(content, str) and not parse_special:
            spelled += bool(vocabulary.any_control.search(content))
        encoded[place] = list(encode(content))
        tokens += sum(len(example.ids) for example in encoded[place])
    items = [example for place in sorted(encoded) for example in encoded[place]]
    del drops["empty"]  # Blank lines
    lost = "; ".join(f"{count:,} {reason}" for reason, count in (+drops).items())
    source = files[0] + (f" and {len(files) - 1:,} more" if files[1:] else "")
    if not items:
        raise InputError(f"{source}: nothing to train on ({lost or 'empty'}). Check the data.")
    if lost:
        warn(f"{source}: not all of it is used: {lost}.")
    if reader.unused:
        fields = ", ".join(f"{name!r} in {n:,} records" for name, n in reader.unused.most_common(8))
        warn(f"{source}: these fields are not read: {fields}. Put what matters into a turn.")
    if spelled:
        warn(
            f"{source}: {spelled:,} documents spell control tokens, which are read as plain text. "
            "Set parse_special to read them as tokens."
        )
    if counts is not None:
        counts += drops
    return items


def _chat_examples(
    turns: list[Turn], sequences: list[tuple[Any, Any]], limit: int, drops: Counter[str]
) -> Iterator[Example]:
    """Yield a chat's sequences of at most `limit` ids, and count the answers that do not fit."""
    prompts = [a.content for a, b in pairwise(turns) if b.role == "assistant" and b.trained]
    drops["chats that end with an unanswered turn"] += turns[-1].role != "assistant"
    system = turns[0].content if turns[0].role == "system" else None
    thinking = any(x.role == "assistant" and x.trained and x.has_thought for x in turns)
    continues = False
    for ids, mask in sequences:
        ends = np.flatnonzero(np.diff(mask, append=False))[1::2]  # The last id of each answer
        prompt, prompts = prompts[0], prompts[len(ends) :]
        if (first := mask.index(True)) >= limit:
            drops[_LONG_PROMPT] += 1
            continue
        drops[_TRUNCATED] += int((ends >= limit).sum())
        scored = first if all(mask[first:limit]) else np.array(mask[:limit])
        yield Example(np.array(ids[:limit], np.int32), scored, prompt, system, thinking, continues)
        continues = True
    drops[_TRUNCATED] += len(prompts)


def _contents(
    file: str, options: ReadOptions, reader: ChatReader, kind: str, drops: Counter[str]
) -> Iterator[str | Record]:
    """Yield a file's documents, or the records of its chats. One of several files may have none."""
    read = partial(records, file, options, splits=options.wanted_splits)
    if kind != "chat":
        keys, passed = reader.keys if kind == "auto" else None, Counter[str]()
        if not (first := next(read(keys=keys, plain=True, drops=passed), None)):
            drops += passed
            return
        if kind == "text" or not reader.is_chat(first):
            yield from documents(file, options, drops)
            return
    yield from read(keys=reader.keys, drops=drops)


def _spread(
    files: list[str], read: Callable[[str], Iterator[str | Record]], size: int, drops: Counter[str]
) -> Iterator[tuple[tuple[int, int], str | Record]]:
    """Yield the files' contents after their places, so that any first part is an even sample.

    About `size` bytes are held at once, and the files are read again if more are wanted. Remote
    files give equal parts from their starts, so that the rest is never fetched.
    """
    total = max(size, estimate_text_size(files))
    low, high = 0.0, size / total
    while not low or drops[_UNREAD]:
        counted, band, beyond = drops.copy(), [], 0
        for number, file in enumerate(files):
            remote, length = is_remote(file), 0
            for index, content in enumerate(read(file)):
                key = length * len(files) / total if remote else (number + index) * _GOLDEN % 1
                if low <= key < high:
                    band.append((key, (number, index), content))
                beyond += key >= high
                if remote and key >= high:
                    break
                length += len(str(content)) if remote else 0
        if low:  # The first reading has counted what the reader leaves out.
            drops &= counted
        drops[_UNREAD] = len(band) + beyond
        band.sort(reverse=True)
        while band:
            yield band.pop()[1:]
            drops[_UNREAD] -= 1
        low, high = high, 2 * high


def split_examples(
    items: list[Example],
    valid: list[Example] | None,
    vocabulary: Vocabulary,
    *,
    seq_len: int = 128,
    holdout_tokens: int | None = 1024,
    seed: int = 1234,
) -> Examples:
    """Hold out part of `valid`, or else up to a tenth of `items`, and split both into sequences.

    Chats are held out whole, and exact copies of what is held out are not trained on. What still
    leaks is not scored: always if the split is made here, and above a tenth if it is the user's. A
    `holdout_tokens` of None takes all of `valid`, and otherwise more of chats than of text.
    """
    random = np.random.default_rng(seed)
    if holdout_tokens is None:
        # A chat is only one sequence of the interval, so it takes more of their tokens.
        usual = 16_384 if any(item.prompt is not None for item in items) else 1024
        holdout_tokens = sum(len(item.ids) for item in valid) if valid else usual
    items = _shuffled(items, random)
    if valid:
        held, _ = _take(_shuffled(valid, random), holdout_tokens)
        whole = held
    else:
        tenth = max(2, sum(len(item.ids) for item in items) // 10)
        held, rest = _take(items, min(holdout_tokens, tenth))
        whole = items[: len(held)]  # The last of them may have been split, and its copies were not.
        if _without(rest, whole):
            items = rest
        else:
            held = whole = []
            warn("There is too little data to hold any out, so there is no held-out loss.")
    if not (kept := _without(items, whole)):
        raise InputError("All of train_data is in valid_data too. Keep the two apart.")
    # A copy that is not trained on is still the context of its chat's later sequences.
    trained = set(map(id, kept))
    seen = [item for chat in _grouped(items) if id(chat[-1]) in trained for item in chat]
    leaked = _leaked(held, seen, vocabulary)
    leaks = Leaks(np.repeat(leaked, [len(item.ids) for item in held]))
    if leaks.too_many or not valid:
        held = [item for item, leak in zip(held, leaked, strict=True) if not leak]
    sequences = _sequences(kept, seq_len), _sequences(held, seq_len)
    return Examples(*sequences, (held or kept)[:2], leaks, len(items) - len(kept))


def _grouped(items: list[Example]) -> list[list[Example]]:
    """Return the sequences of each chat together, and each text alone."""
    starts = [index for index, item in enumerate(items) if not item.continues]
    return [items[start:end] for start, end in pairwise([*starts, len(items)])]


def _shuffled(items: list[Example], random: np.random.Generator) -> list[Example]:
    groups = _grouped(items)
    return [item for index in random.permutation(len(groups)) for item in groups[index]]


def _without(items: list[Example], others: list[Example]) -> list[Example]:
    copies = {item.ids.tobytes() for item in others}
    return [item for item in items if item.ids.tobytes() not in copies]


def _leaked(held: list[Example], kept: list[Example], vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """Compare by words. A chat template, or an instruction that many prompts have, is no leak."""
    if not held:
        return np.zeros(0, bool)
    prompts = [*dict.fromkeys(x.prompt for x in (*held, *kept) if x.prompt is not None)]
    opening = os.path.commonprefix(prompts).rpartition(" ")[0]
    sample = [prompt.removeprefix(opening).casefold().split() for prompt in prompts[:200]]
    counts = Counter(phrase for words in sample for phrase in set(_phrases(words)))
    common = {phrase for phrase, count in counts.items() if count >= max(5, len(sample) / 20)}

    def text(item: Example) -> str:
        if item.prompt is None:
            return vocabulary.decode(item.ids.tolist())
        words = item.prompt.removeprefix(opening).casefold().split()
        for start in [at for at, phrase in enumerate(_phrases(words)) if phrase in common]:
            words[start : start + _PHRASE] = [""] * _PHRASE
        return " ".join([*words, vocabulary.decode(item.ids[item.mask].tolist())])

    return leaks_in_texts(map(text, held), map(text, kept)).leaked


def _phrases(words: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(_PHRASE)), strict=False)


def _take(items: list[Example], tokens: int) -> tuple[list[Example], list[Example]]:
    """Split off the first items, of about so many tokens. A text much longer is split."""
    taken = 0
    for index, item in enumerate(items):
        if taken >= tokens and not item.continues:
            return items[:index], items[index:]
        if item.prompt is None and len(item.ids) > 3 * max(2, tokens):
            cut = max(2, tokens - taken)
            head, tail = Example(item.ids[:cut]), Example(item.ids[cut:])
            return [*items[:index], head], [tail, *items[index + 1 :]]
        taken += len(item.ids)
    return items, []


def _sequences(items: list[Example], length: int) -> list[Example]:
    """Keep each chat alone. Join the texts, and split them so that every next token counts once."""
    texts = [item.ids for item in items if item.prompt is None]
    stream = np.concatenate(texts) if texts else np.empty(0, np.int32)
    windows = [Example(stream[at : at + length + 1]) for at in range(0, len(stream) - 1, length)]
    return [item for item in items if item.prompt is not None] + windows
