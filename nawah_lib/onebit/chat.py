"""Talk to a packed model: replies as a stream, with a cache that lasts from turn to turn."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from transformers import DynamicCache

from nawah_lib.onebit.adapter import read_adapter
from nawah_lib.onebit.architecture import context_length, open_model
from nawah_lib.onebit.model import build_model
from nawah_lib.onebit.template import Turn
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.training.devices import choose_device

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
        ids = self.vocabulary.encode_prompt(turns, self.chat_template)
        if (room := self.context - len(ids)) <= 0:
            raise InputError(
                f"The conversation has {len(ids):,} tokens, and the model takes {self.context:,}. "
                "Start a new one, or shorten the message."
            )
        decoder = DecodeStream(skip_special_tokens=True)
        reply, limit = "", min(room, self.new_tokens)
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
        """Answer each line of standard input: in one conversation, or if `separate` each alone."""
        if terminal := sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  Gives `input` its editing keys and history.
            print("Type /new for a new conversation, and Ctrl-D to end.", file=sys.stderr)
        with suppress(EOFError):
            while True:
                message = input("> " if terminal else "").removeprefix("\ufeff").strip()
                if separate or message == "/new":
                    self.restart()
                if message not in ("", "/new"):
                    for piece in self.stream(message):
                        print(piece, end="", flush=True)
                    print(flush=True)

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
        cached, self._cached = self._cached, []  # If the pass is interrupted, the cache is void.
        inputs = torch.tensor([ids], device=self.model.device)
        out = self.model(inputs, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cached = cached + ids
        return out.logits[0, -1].cpu()

    def _choose(self, logits: torch.Tensor) -> int:
        if not self.temperature:
            return int(logits.argmax())
        chances = ((logits.double() - logits.max()) / self.temperature).softmax(0)
        return int(torch.multinomial(chances, 1, generator=self._random))
