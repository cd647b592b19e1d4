"""A GGUF file's own tokenizer and chat template."""

import os
import re
from collections.abc import Sequence
from typing import Any

from gguf import TokenType

from nawah_lib.onebit.container import GGUFFile, fetch, open_gguf
from nawah_lib.runs.errors import InputError, warn

_BREAK = "\ufdd0"  # A code point that Unicode keeps out of all text


class Vocabulary:
    """Gives llama.cpp's token ids. In users' text a control token's spelling is only text."""

    def __init__(self, file: GGUFFile) -> None:
        from transformers.integrations.gguf import gguf_tokenizer_mapping as mapping

        self._path = file.path
        header = {key.removeprefix("tokenizer."): value for key, value in file.metadata.items()}
        fields = mapping.GGUF_TOKENIZER_MAPPING["tokenizer"]
        described = {name: header[key] for key, name in fields.items() if key in header}
        try:
            self.backend, _ = mapping.convert_gguf_tokenizer(file.architecture, described)
            self._tokens: list[str] = header["ggml.tokens"]
            self.eos: int = range(len(self._tokens))[header["ggml.eos_token_id"]]
            adds_bos = header.get("ggml.add_bos_token", header["ggml.model"] == "llama")
            self.start = [range(len(self._tokens))[header["ggml.bos_token_id"]]] if adds_bos else []
        except Exception as error:  # tokenizers raises a bare Exception.
            raise InputError(
                f"{file.path}: its tokenizer cannot be built ({error!r}). Convert the model again."
            ) from error
        if (rule := header.get("ggml.pre")) not in (*mapping.GGUF_PRE_TOKENIZER_SPLITS, "gpt-2"):
            warn(f"{file.path}: unknown tokenizer.ggml.pre {rule!r}; ids may not be llama.cpp's.")
        self.backend.encode_special_tokens = True
        self.template: str | None = header.get("chat_template")
        kinds = enumerate(header.get("ggml.token_type", ()))
        self._control = {self._tokens[i]: i for i, kind in kinds if kind == TokenType.CONTROL}
        spellings = sorted(self._control, key=len, reverse=True)
        self._any_control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """Return a text's ids, after BOS if `bos` and the file asks for one."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"The text {text[:40]!r} is not valid Unicode. Use UTF-8.") from None
        ids = self.backend.encode(text, add_special_tokens=False).ids
        return self.start + ids if bos else ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of some ids, without control tokens."""
        return self.backend.decode(list(ids))

    def encode_prompt(self, prompt: str, chat: bool = True) -> list[int]:
        """Return all that precedes an answer: a chat's first turn, or the prompt as a line."""
        if not (chat and self.template):
            return self.encode(prompt if prompt[-1:].isspace() else prompt + "\n")
        from transformers.utils.chat_template_utils import render_jinja_template

        # Only the template's control tokens count, so those in the prompt are broken for now.
        guarded = self._any_control.sub(lambda found: _BREAK.join(found[0]), prompt)
        try:
            rendered: Any = render_jinja_template(
                [[{"role": "user", "content": guarded}]],
                chat_template=self.template,
                add_generation_prompt=True,
                enable_thinking=False,
                bos_token="",
                eos_token=self._tokens[self.eos],
            )
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"{self._path}: its chat template fails ({error}). Turn chat_template off."
            ) from error
        ids = list(self.start)
        for piece in self._any_control.split(rendered[0][0]):
            control = self._control.get(piece)
            ids += (
                self.encode(piece.replace(_BREAK, ""), bos=False) if control is None else [control]
            )
        return ids


def load_tokenizer(path: str | os.PathLike[str]) -> Vocabulary:
    """Return the tokenizer that a GGUF model holds, with `encode` and `decode`."""
    return Vocabulary(open_gguf(fetch(path)))
