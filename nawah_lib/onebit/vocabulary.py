"""A GGUF file's own tokenizer, for text and for chats."""

import math
import os
import re
from collections.abc import Iterator, Sequence

from gguf import TokenType

from nawah_lib.onebit.bpe import JOIN, WHOLE_WORDS_AND_BOS, build_tokenizer, check_pre_tokenizer
from nawah_lib.onebit.container import GGUFFile, open_gguf
from nawah_lib.onebit.template import END_THINK, THINK, ChatTemplate, Turn
from nawah_lib.runs.errors import InputError

END_TOKENS_KEY = "nawah.end_token_ids"  # All of them; llama.cpp's keys have room for three.
_BREAK = "\ufdd0"  # A code point that Unicode keeps out of all text
_END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>")


class Vocabulary:
    """Gives llama.cpp's token ids. In users' text a control token's spelling is only text.

    The file must have passed `check_pre_tokenizer`, as one from `open_model` has.
    """

    def __init__(self, file: GGUFFile) -> None:
        header = {key.removeprefix("tokenizer."): value for key, value in file.metadata.items()}
        try:
            self.backend = build_tokenizer(header)
            self._tokens: list[str] = header["ggml.tokens"]
            ids = range(len(self._tokens))
            self.eos: int = ids[header["ggml.eos_token_id"]]
            self._sentencepiece = header["ggml.model"] == "llama"
            usual = self._sentencepiece or header.get("ggml.pre") in WHOLE_WORDS_AND_BOS
            bos = [ids[header["ggml.bos_token_id"]]] if "ggml.bos_token_id" in header else []
            self.start = [bos[0]] if header.get("ggml.add_bos_token", usual) else []
        except Exception as error:  # tokenizers raises a bare Exception.
            raise file.damaged(f"its tokenizer cannot be built ({error!r})") from error
        spellings = self._tokens[bos[0]] if bos else "", self._tokens[self.eos]
        source = header.get("chat_template")
        self.template = ChatTemplate(source, file.path, *spellings) if source else None
        kinds = enumerate(header.get("ggml.token_type", ()))
        self._control = {self._tokens[i]: i for i, kind in kinds if kind == TokenType.CONTROL}
        longest_first = map(re.escape, sorted(self._control, key=len, reverse=True))
        self.any_control = re.compile(f"({'|'.join(longest_first) or '(?!)'})")
        ends = [header.get(f"ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        ends += [self._control.get(spelling) for spelling in _END_OF_TURN]
        ends += header.get(END_TOKENS_KEY, [])
        self.stops: list[int] = sorted({end for end in ends if end is not None})

    def encode(self, text: str, *, bos: bool = True, parse_special: bool = False) -> list[int]:
        """Return a text's ids, after BOS if `bos` and the file asks for one."""
        ids = self._with_control(text) if parse_special else self._plain(text)
        return self.start + ids if bos and ids[:1] != self.start else ids

    def _plain(self, text: str, continues: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"The text {text[:40]!r} is not valid Unicode. Use UTF-8.") from None
        joined = JOIN + text if continues and self._sentencepiece else text
        return self.backend.encode(joined, add_special_tokens=False).ids

    def _with_control(self, text: str, continues: bool = False) -> list[int]:
        """`continues` says that plain text precedes, so that SentencePiece adds no space."""
        ids = []
        for index, piece in enumerate(self.any_control.split(text)):
            plain = piece.replace(_BREAK, "")
            ids += [self._control[piece]] if index % 2 else self._plain(plain, continues > index)
        return ids

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Return the text of some ids, with control tokens only if `special`."""
        return self.backend.decode(list(ids), skip_special_tokens=not special)

    def encode_prompt(
        self, prompt: str | Sequence[Turn], chat: bool = True, thinking: bool | None = None
    ) -> list[int]:
        """Return all that precedes an answer: through the chat template, or each turn as a line."""
        turns = [Turn("user", prompt)] if isinstance(prompt, str) else prompt
        if chat and self.template:
            text = self.template.prompt(self._escaped(turns), thinking)
            return self.encode(text, parse_special=True)
        return self.start + [token for turn in turns for token in self._line(turn)]

    def encode_chat(
        self, turns: Sequence[Turn], chat: bool = True, limit: float = math.inf
    ) -> Iterator[tuple[list[int], list[bool]]]:
        """Yield a chat's ids, and which of them are trained: the answers and what ends them.

        Each answer follows just the ids that would prompt it. So where a template rewrites
        earlier turns, as Qwen3's does, each answer gets a sequence of its own. The first
        answer that starts after `limit` ids is the last.
        """
        ids: list[int] = []
        trained: list[bool] = []
        written, escaped = "", self._escaped(turns)
        for index, turn in enumerate(turns):
            if turn.role != "assistant" or not turn.trained:
                continue
            if chat and self.template:
                prompt, reply = self.template.undated.exchange(escaped[: index + 1])
                if ids and not prompt.startswith(written):
                    yield ids, trained
                    ids, trained = [], []
                rest = prompt.removeprefix(written)
                ids += self._with_control(rest) if ids else self.encode(prompt, parse_special=True)
                reply = self._up_to_end_token(reply, escaped[index].content)
                answer = self._with_control(reply, self._tokens[ids[-1]] not in self._control)
                answer += [] if answer and answer[-1] in self.stops else [self.eos]
                written = prompt + reply
            else:
                ids, answer = self.encode_prompt(turns[:index], False), self._line(turn)
            trained += [False] * (len(ids) - len(trained)) + [True] * len(answer)
            ids += answer
            if len(ids) - len(answer) >= limit:
                break
        yield ids, trained

    def _line(self, turn: Turn) -> list[int]:
        if turn.role == "assistant":
            return [*self._plain(turn.content), self.eos]
        return self._plain(turn.content if turn.content[-1:].isspace() else turn.content + "\n")

    def _up_to_end_token(self, reply: str, content: str) -> str:
        """Truncate a reply after its end token. Where the template writes none, EOS is added."""
        for found in self.any_control.finditer(reply):
            if self._control[found[0]] in self.stops:
                return reply[: found.end()]
        thought, closed, _ = reply.rpartition(END_THINK)
        if closed:  # The prompt may have opened the thought, so take that as the template has it.
            content = thought + closed + content.rpartition(END_THINK)[2]
        return content + self._tokens[self.eos] * (self._tokens[self.eos] in self._control)

    def _escaped(self, turns: Sequence[Turn]) -> list[Turn]:
        """Break the control tokens that turns spell, but for those round an answer's thought."""

        def escape(turn: Turn) -> str:
            kept = (THINK, END_THINK) if turn.role == "assistant" else ()
            return self.any_control.sub(
                lambda found: found[0] if found[0] in kept else _BREAK.join(found[0]), turn.content
            )

        return [turn._replace(content=escape(turn)) for turn in turns]


def load_tokenizer(path: str | os.PathLike[str]) -> Vocabulary:
    """Return the tokenizer that a GGUF model holds, with `encode` and `decode`."""
    return Vocabulary(open_gguf(path, check_pre_tokenizer))
