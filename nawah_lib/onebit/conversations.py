"""Read a record of chat data as turns, in whichever of the usual layouts it has."""

import re
from collections import Counter
from collections.abc import Iterator

from nawah_lib.corpus.read import Record
from nawah_lib.onebit.template import Turn
from nawah_lib.runs.errors import InputError

_CHAT_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("instruction", "input")
_ANSWER_KEYS = ("completion", "response", "output")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
# Marks of a turn or a record that is not for training: one of these at 0 or false, or a true mask
_TRAIN_KEYS = (
    *("weight", "train", "training", "trainable", "kto_tag"),
    *("loss", "has_loss", "loss_mask", "step_loss_mask"),
)
_MASK_KEYS = ("mask", "masked", "ignore", "skip")
_NOT_TEXT = re.compile(r"(?i)(.*[_ ])?(id|idx|category|source|lang|language|split)|role|from|type")


class ChatReader:
    """Reads turns, and counts in `unused` the fields of text that no turn holds."""

    def __init__(self, prompt_key: str, answer_key: str, text_key: str) -> None:
        self.prompt_key, self.text_key = prompt_key, text_key
        self.answer_keys = (answer_key, *_ANSWER_KEYS)
        self.keys = {"prompt": [prompt_key, *_PROMPT_KEYS, *_CHAT_KEYS], "text": [text_key]}
        self.unused: Counter[str] = Counter()

    def is_chat(self, record: Record) -> bool:
        """Tell a chat from a document by its fields. If it has both, the user must choose."""
        text, chat = record.key(self.text_key), record.key(*self.keys["prompt"])
        if bool(text) != bool(chat):
            return bool(chat)
        named_chat = (self.prompt_key, self.answer_keys[0]) != ("prompt", "answer")
        if text and named_chat != (self.text_key != "text"):
            return named_chat
        answered = record.key(self.prompt_key, *self.answer_keys)
        if text and not (answered or _lists_turns(record, *_CHAT_KEYS)):
            return False
        raise InputError(
            f"{record.place}: the fields {list(record.fields)[:20]} fit both text and a chat, or "
            "neither. Set data_kind (--data-kind), or text_key, or set prompt_key and answer_key."
        )

    def turns(self, record: Record) -> list[Turn]:
        """Return a record's turns, with an answer to train on; none if all are marked not to be."""
        if not _is_for_training(record, self.prompt_key, self.answer_keys[0]):
            return []
        answered = record.key(*self.answer_keys)
        if record.key(*_CHAT_KEYS) and not (answered and record.key(self.prompt_key)):
            turns = _messages(record, *_CHAT_KEYS)
        elif _lists_turns(record, self.prompt_key):  # Before a completion, they are only context.
            turns = _messages(record, self.prompt_key, trained=not answered)
        else:
            turns = [*_history(record), Turn("user", self._prompt(record))]
            answered = answered or self.answer_keys[0]
        if answered and _lists_turns(record, answered):
            turns += _messages(record, answered)
        elif answered and (not turns or turns[-1].role != "assistant"):
            turns.append(Turn("assistant", record.require("answer", *self.answer_keys)))
        system = record.text("system", "system_prompt")
        if system.strip() and all(turn.role != "system" for turn in turns):
            turns.insert(0, Turn("system", system))
        # A greeting, which nothing prompts, is only context.
        first = next((n for n, turn in enumerate(turns) if turn.role == "user"), 1)
        turns[:first] = [
            x._replace(trained=False) if x.role == "assistant" else x for x in turns[:first]
        ]
        answers = [turn for turn in turns[first:] if turn.role == "assistant"]
        if not answers:
            raise record.error("no assistant's turn follows a prompt. Fix or delete it.")
        if not any(turn.trained for turn in answers):
            return []
        used = "\n".join(turn.content for turn in turns)
        self.unused.update(set(_other_texts(record.fields, used)))
        return turns

    def _prompt(self, record: Record) -> str:
        keys = (self.prompt_key, *_PROMPT_KEYS) if record.key(*_PROMPT_KEYS) else (self.prompt_key,)
        used = (record.key(*keys), record.key(*self.answer_keys))
        more = [record.text(key) for key in ("input", "context") if record.key(key) not in used]
        if more := [text for text in more if text.strip()]:
            first = record.text(*keys)
            return "\n\n".join([first] * bool(first.strip()) + more)
        return record.require("prompt", *keys)


def _messages(record: Record, *keys: str, trained: bool = True) -> list[Turn]:
    turns = []
    for number, message in enumerate(record.children(*keys), 1):
        name = message.text("role", "from")
        role = _ROLES.get(name.strip().lower())
        if message.value("tool_calls", "function_call") or not role:
            what = "calls a tool" if role else f"has the role {name!r}"
            raise record.error(
                f"turn {number} {what}, but only plain turns of system, user and assistant "
                "are read. Write it as one of those, or delete the record."
            )
        parts = message.children("content") if _lists_turns(message, "content") else []
        if any(part.text("type") not in ("", "text") for part in parts):
            raise record.error(f"turn {number} has a part that is not text. Fix or delete it.")
        content = "".join(part.text("content", "value", "text") for part in parts or [message])
        if content.strip():
            turns.append(Turn(role, content, trained and _is_for_training(message)))
        elif role != "system":
            raise record.error(f"turn {number} has no content. Fix or delete it.")
    return turns


def _is_for_training(record: Record, *named: str) -> bool:
    """Read the marks of a turn or a record, which in a table are text. No `named` field is one."""
    read = {key.casefold() for key in named}

    def marks(*keys: str) -> set[str]:
        return {str(record.value(key)).strip().lower() for key in keys if key not in read}

    rejected = marks("label") == {"false"}  # In preference data; a label of 0 may be a class.
    masked = marks(*_MASK_KEYS) & {"true", "yes", "1", "1.0"}
    return not (rejected or masked or marks(*_TRAIN_KEYS) & {"false", "no", "0", "0.0"})


def _other_texts(value: object, used: str, name: str = "") -> Iterator[str]:
    """Name the fields, at any depth, whose text is not part of `used`."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in (*_TRAIN_KEYS, *_MASK_KEYS) and not _NOT_TEXT.fullmatch(str(key)):
                yield from _other_texts(item, used, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for item in value:
            yield from _other_texts(item, used, name)
    elif isinstance(value, str) and value.strip() not in used:
        yield name


def _lists_turns(record: Record, *keys: str) -> bool:
    value = record.value(*keys)
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _history(record: Record) -> list[Turn]:
    """Return the earlier turns of an Alpaca record, which are pairs of a prompt and its answer."""
    pairs = record.value("history") or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        raise record.error("'history' must be a list of [prompt, answer] pairs. Fix or delete it.")
    return [turn for ask, say in pairs for turn in (Turn("user", ask), Turn("assistant", say))]
