"""Talk to a packed model: replies as a stream, with a cache that lasts from turn to turn."""

import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from transformers import DynamicCache

from nawah_lib.onebit.adapter import read_adapter
from nawah_lib.onebit.architecture import context_length, open_model
from nawah_lib.onebit.messages import LONGEST, PIECE, read_messages
from nawah_lib.onebit.model import build_model
from nawah_lib.onebit.template import Turn
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.training.compat import CACHE
from nawah_lib.training.devices import choose_device, explaining_out_of_memory

_PREFILL = 512  # Tokens of a prompt in one pass


class Chat:
    """A conversation with a model. At a temperature of 0 each token is the likeliest.

    `system` defaults to the adapter's. `any_base` admits an adapter of other weights.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        adapter: str | os.PathLike[str] | None = None,
        *,
        system: str | None = None,
        new_tokens: int = 512,
        temperature: float = 0.0,
        seed: int = 1234,
        chat_template: bool = True,
        precision: str = "auto",
        device: str = "auto",
        any_base: bool = False,
    ) -> None:
        if not (new_tokens > 0 and 0 <= temperature < math.inf and 0 <= seed < 2**64):
            raise InputError(
                f"new_tokens is {new_tokens}, temperature {temperature} and seed {seed}. "
                "Choose a positive number of tokens, and 0 or more for the other two."
            )
        file = open_model(model)
        pairs = read_adapter(adapter, file) if adapter else None
        if pairs and not (any_base or pairs.fits(file)):
            raise InputError(
                f"{adapter} was made for other weights than those of {file.path}. Name its own "
                "model or, for another quantisation of that, set any_base (--any-base)."
            )
        self.vocabulary, self.context = Vocabulary(file), context_length(file)
        self.model = build_model(file, pairs, choose_device(device), precision)
        self.system = self.model.system_prompt if system is None else system
        self.chat_template = chat_template
        self.new_tokens, self.temperature = new_tokens, temperature
        self._random = torch.Generator().manual_seed(seed)
        self._cache: Any = None
        self._cached: list[int] = []
        self.restart()

    def restart(self) -> None:
        """Forget all turns but the system's."""
        self.turns = [] if self.system is None else [Turn("system", self.system)]

    def reply(self, message: str) -> str:
        """Return the whole reply to a message."""
        return "".join(self.stream(message))

    def stream(self, message: str) -> Iterator[str]:
        """Yield the reply to a message in whole characters. Once it ends, both join `turns`."""
        turns = [*self.turns, Turn("user", message)]
        ids = self._prompt(turns)
        decoder = DecodeStream(skip_special_tokens=True)
        reply, limit = "", min(self.context - len(ids), self.new_tokens)
        for count, token in enumerate(self.tokens(ids)):
            if token in self.vocabulary.stops:
                break
            if piece := decoder.step(self.vocabulary.backend, token):
                reply += piece
                yield piece
            if count + 1 == limit:
                warn(f"The reply is truncated at {limit:,} tokens, by --new-tokens or the context.")
                break
        self.turns = [*turns, Turn("assistant", reply)]

    def converse(self, separate: bool = False) -> None:
        """Answer each message of standard input: in one conversation, or if `separate` each alone.

        One that cannot be answered gets a warning and an empty line, and the chat continues.
        """
        refused = 0
        for message in read_messages():
            if separate or message is None:
                self.restart()
            if message is None:
                continue
            try:
                for piece in self.stream(message):
                    print(piece, end="", flush=True)
            except InputError as error:
                refused += 1
                warn(f"No reply. {error}")
            print(flush=True)
        if refused and not sys.stdin.isatty():
            raise InputError(f"{refused:,} of the messages got no reply; see the warnings.")

    def _prompt(self, turns: list[Turn]) -> list[int]:
        """Return the ids that ask for a reply, if they leave room for one."""
        # A tokenizer needs a hundred times a text's size, so a huge one is first counted in pieces.
        text = turns[-1].content
        pieces = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
        counts = itertools.accumulate(len(self.vocabulary.encode(one)) for one in pieces)
        if len(text) > LONGEST or any(count > 2 * self.context for count in counts):
            raise InputError(
                f"The message is far too long: the model takes {self.context:,} tokens. Shorten it."
            )
        ids = self.vocabulary.encode_prompt(turns, self.chat_template, self.model.thinking)
        if len(ids) >= self.context:
            raise InputError(
                f"The conversation has {len(ids):,} tokens, and the model takes {self.context:,}. "
                "Start a new one (/new), or shorten the message."
            )
        return ids

    def tokens(self, ids: list[int]) -> Iterator[int]:
        """Continue some ids without end, computing only what the cache does not hold."""
        shared, cached = len(os.path.commonprefix([self._cached, ids[:-1]])), len(self._cached)
        # A recurrent block cannot take tokens back.
        if not shared or (shared < cached and self.model.architecture == "qwen35"):
            self._cache, shared = DynamicCache(config=self.model.config), 0
        elif shared < cached:
            self._cache.crop(shared - cached)
        self._cached, waiting = ids[:shared], ids[shared:]
        while True:
            for start in range(0, len(waiting), _PREFILL):
                logits = self._advance(waiting[start : start + _PREFILL])
            waiting = [self._choose(logits)]
            yield waiting[0]

    @torch.inference_mode()
    def _advance(self, ids: list[int]) -> torch.Tensor:
        cache, cached = self._cache, self._cached + ids
        self._cache, self._cached = None, []  # If the pass is interrupted, the cache is void.
        with explaining_out_of_memory(
            f"Out of memory on {self.model.device}, at {len(cached):,} tokens. Start a new "
            "conversation (/new), shorten the message, or choose another device."
        ):
            inputs = torch.tensor([ids], device=self.model.device)
            out = self.model(inputs, use_cache=True, logits_to_keep=1, **{CACHE: cache})
        self._cache, self._cached = cache, cached
        return out.logits[0, -1].cpu()

    def _choose(self, logits: torch.Tensor) -> int:
        if not self.temperature:
            return int(logits.argmax())
        chances = ((logits.double() - logits.max()) / self.temperature).softmax(0)
        return int(torch.multinomial(chances, 1, generator=self._random))
