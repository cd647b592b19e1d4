"""A sentence encoder's vectors of texts, each computed once and kept on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch
import xxhash
from numpy.typing import NDArray
from safetensors.numpy import load, save
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import normalize, pad

from nawah_lib.pretrain.data import Data
from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import atomic_path
from nawah_lib.training.devices import has_bf16
from nawah_lib.training.models import loading

CACHE_VERSION = 1
_BLOCK = 4096  # Texts in a file of the cache, and so the most that a stop loses
_BATCH_TOKENS, _BATCH_TEXTS = 768, 1024  # In a batch of one length, and in a padded one
_CHECKED_TOKENS = 2**13  # Of each language
_SPELLING = 0.8  # Tokens a letter, from which a tokenizer has no words of a language
_SAMPLE = 2**16  # Texts from which a projection is fitted
_WHITENING = 0.25  # 0 keeps the variances of the teacher's components, and 0.5 evens them.
_MARKS = regex.compile(r"[\p{M}\u0640]")
# In the scripts that are left out, a character is a word or a syllable.
_LONG_WORD = regex.compile(r"(?V1)[\p{L}--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]]{4,}")


class Teacher:
    """Any model that sentence-transformers loads, by name or folder."""

    def __init__(self, name: str, cache: Path, device: torch.device) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError:
            raise InputError(
                "A teacher needs sentence-transformers: pip install 'nawah[teacher]'."
            ) from None
        # On texts of a few words, a CPU's fused attention takes longer than plain products.
        attention = {"attn_implementation": "eager"} if device.type == "cpu" else {}
        with loading(name, kind="a sentence encoder's folder as teacher"):
            self.model: Any = SentenceTransformer(name, device=str(device), model_kwargs=attention)
        self.name, self.device, self.fingerprint = name, device, _fingerprint(self.model)
        self.folder = cache / f"teacher-{CACHE_VERSION}-{self.fingerprint}"
        # Autocast alone would round the weights again for every batch, and half precision is slow
        # on a processor that emulates it.
        self.model.to(torch.bfloat16 if has_bf16(device) else torch.float32)

    def check_languages(self, data: Data) -> None:
        """Refuse a teacher that spells one of the languages letter by letter, or not at all."""
        backend = getattr(self.model.tokenizer, "backend_tokenizer", self.model.tokenizer)
        if not isinstance(backend, Tokenizer):
            return
        tokenizer, stream = Tokenizer.from_str(backend.to_str()), data.stream
        tokenizer.no_padding()
        unknown = tokenizer.token_to_id(getattr(self.model.tokenizer, "unk_token", "") or "[UNK]")
        for language, chunks in stream.by_language(stream.trainable).items():
            ids = stream.read(chunks[: 1 + _CHECKED_TOKENS // stream.length]).ravel()
            words = _LONG_WORD.findall(_MARKS.sub("", data.tokenizer.decode(ids.tolist())))
            rows = tokenizer.encode_batch([f" {word}" for word in words], add_special_tokens=False)
            pairs = zip(words, rows, strict=True)
            tokens = sum(len(word) if unknown in row.ids else len(row.ids) for word, row in pairs)
            if tokens > _SPELLING * (letters := sum(map(len, words))):
                raise InputError(
                    f"The teacher {self.name} has no words of {language_name(language)}: it needs "
                    f"{tokens:,} tokens for {letters:,} letters, so its vectors of that text would "
                    "mean little. Choose a teacher that knows every language of the bins, such as "
                    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
                )

    def encode(self, texts: Sequence[str]) -> NDArray[np.float16]:
        """Compute the texts' unit vectors."""
        lengths = np.zeros(len(texts), int)  # A GPU takes a few padded batches, and so few shapes.
        if self.device.type == "cpu":
            mask = self.model.preprocess(list(texts)).get("attention_mask")
            lengths = lengths if mask is None else mask.sum(1).numpy()
        order, parts = np.argsort(lengths, kind="stable"), []
        with torch.autocast(self.device.type, torch.bfloat16, enabled=has_bf16(self.device)):
            for length in np.unique(lengths).tolist():  # Texts of one length need no padding.
                alike = [texts[i] for i in order[lengths[order] == length]]
                size = max(1, _BATCH_TOKENS // length) if length else _BATCH_TEXTS
                options = {"batch_size": size, "show_progress_bar": False}
                parts.append(self.model.encode(alike, convert_to_tensor=True, **options).float())
        vectors = normalize(torch.cat(parts))
        return vectors.half().cpu().numpy()[np.argsort(order)]

    def vectors(self, texts: Sequence[str]) -> NDArray[np.float16]:
        """Return the texts' unit vectors, computing only those that the cache lacks."""
        known = self._cached()
        keys = [xxhash.xxh3_64_intdigest(text.encode()) for text in texts]
        missing = [i for i, key in enumerate(keys) if key not in known]
        with Progress("Teacher", len(texts), "texts", len(texts) - len(missing)) as progress:
            for start in range(0, len(missing), _BLOCK):
                block = missing[start : start + _BLOCK]
                own = np.array([keys[i] for i in block], np.uint64)
                vectors = self.encode([texts[i] for i in block])
                content = save({"keys": own, "vectors": vectors})
                name = f"{xxhash.xxh3_64_hexdigest(content)}.safetensors"
                with atomic_path(self.folder / name) as partial:
                    partial.write_bytes(content)
                known.update(zip(own.tolist(), vectors, strict=True))
                progress.advance(len(block))
        return np.stack([known[key] for key in keys])

    def targets(self, texts: Sequence[str], width: int) -> Tensor:
        """Return the texts' vectors in a model's `width`."""
        return project(self.vectors(texts), width)

    def _cached(self) -> dict[int, NDArray[np.float16]]:
        known: dict[int, NDArray[np.float16]] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            # A file is named after its content, so a damaged one is passed over.
            if xxhash.xxh3_64_hexdigest(content := path.read_bytes()) == path.stem:
                block = load(content)
                known.update(zip(block["keys"].tolist(), block["vectors"], strict=True))
        return known


def project(vectors: NDArray[np.float16], width: int) -> Tensor:
    """Return a teacher's vectors on their first principal components, of unit length."""
    sample = torch.from_numpy(vectors[:: 1 + len(vectors) // _SAMPLE]).double()
    variances, axes = (one.flip(-1)[..., :width] for one in torch.linalg.eigh(sample.T.cov()))
    axes = (axes / variances.clamp(min=1e-3 * variances[0]) ** _WHITENING).float()
    centre = sample.mean(0).float()
    parts = [(part.float() - centre) @ axes for part in torch.from_numpy(vectors).split(_SAMPLE)]
    return pad(normalize(torch.cat(parts)), (0, width - axes.shape[1]))


def _fingerprint(model: Any) -> str:
    """Digest what decides the vectors: the weights, the modules, the prompt and the tokenizer."""
    digest = xxhash.xxh3_64(repr((model, model.prompts.get(model.default_prompt_name))).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    tokenizer = getattr(model.tokenizer, "backend_tokenizer", model.tokenizer)
    digest.update(repr((model.max_seq_length, sorted(tokenizer.get_vocab().items()))).encode())
    return digest.hexdigest()
