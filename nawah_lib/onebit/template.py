"""Write turns as a model's chat template does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nawah_lib.runs.errors import InputError

THINK, END_THINK = "<think>", "</think>"
_TRAINING_DATE = date(2024, 7, 26)  # What Llama 3's template writes where it has no clock
_PLACEHOLDER = "\ufdd2"  # A code point that Unicode keeps out of all text


class Turn(NamedTuple):
    """A message of a chat. `trained` matters only in an assistant's."""

    role: str
    content: str
    trained: bool = True

    @property
    def has_thought(self) -> bool:
        """Whether it starts with a thought that is not empty."""
        return bool(self.content.rpartition(END_THINK)[0].strip().removeprefix(THINK))


@dataclass(frozen=True)
class ChatTemplate:
    """A file's Jinja template, with the spellings of its BOS and EOS."""

    source: str
    path: Path
    bos: str
    eos: str

    @cached_property
    def undated(self) -> "ChatTemplate":
        """This template with a fixed date for today's, so that a resumed run has the same ids."""
        clock = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
        source = re.sub(clock, lambda call: repr(_TRAINING_DATE.strftime(call[2])), self.source)
        return replace(self, source=source)

    def prompt(self, turns: Sequence[Turn], thinking: bool | None = None) -> str:
        """Return all that precedes the answer to some turns.

        R1's template opens a thought even with thinking off. None keeps that; False removes it,
        since the template writes a plain answer without it.
        """
        text = self._render(turns, True, bool(thinking))
        for turn in turns:
            self._require(turn, text)
        return re.sub(rf"{THINK}\s*\Z", "", text) if thinking is False else text

    def exchange(self, turns: Sequence[Turn]) -> tuple[str, str]:
        """Return the prompt of the last turn, and that turn with all that is written after it.

        Thinking is on only if that turn has a thought. It is written after one short prompt, since
        earlier turns may change once they are answered: Mistral's lose the system's text.
        """
        content, question = turns[-1].content, Turn("user", "?")
        thought, closed, answer = content.rpartition(END_THINK)
        thought = thought.lstrip().removeprefix(THINK).lstrip("\n")
        thinking = turns[-1].has_thought
        opening = self.prompt([question], thinking)
        whole = self._render([question, turns[-1]], False, thinking)
        self._require(turns[-1], whole)
        reply = whole.removeprefix(opening)
        if reply == whole or (thinking and END_THINK not in reply):
            # The template drops thoughts, or only its prompt opens or closes one.
            if closed and opening.rstrip().endswith(THINK):
                content = thought + closed + answer
            elif closed and not thinking:
                content = answer.lstrip("\n")
            bare = self._render([question, Turn("assistant", _PLACEHOLDER)], False, thinking)
            reply = content + bare.rpartition(_PLACEHOLDER)[2].lstrip()
        return self.prompt(turns[:-1], thinking), reply

    def _require(self, turn: Turn, text: str) -> None:
        # Templates trim a message, and leave out the thoughts of earlier answers.
        if turn.content.rpartition(END_THINK)[2].strip() not in text:
            raise InputError(
                f"{self.path}: its chat template leaves out a {turn.role} turn. "
                "Put that text into a user's turn, or turn chat_template off."
            )

    def _render(self, turns: Sequence[Turn], asking: bool, thinking: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered: Any = render_jinja_template(
                [[{"role": turn.role, "content": turn.content} for turn in turns]],
                chat_template=self.source,
                add_generation_prompt=asking,
                enable_thinking=thinking,
                bos_token=self.bos,
                eos_token=self.eos,
            )
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"{self.path}: its chat template fails ({error}). "
                "Fix the turns, or turn chat_template off."
            ) from error
        return rendered[0][0]
