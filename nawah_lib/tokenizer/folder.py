"""A tokenizer on disk: the folder that `AutoTokenizer.from_pretrained` loads."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer, decoders, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import model_location
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import finish_publishing
from nawah_lib.tokenizer.normal_form import MASK, has_first_space, has_normalization

# Role -> token. In a tokenizer trained here they take the ids 0 to 4, in this order.
SPECIAL_TOKENS = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>", "mask": MASK}
_NEEDED = ("bos", "eos", "pad", "mask")  # A byte-level tokenizer needs no unknown token.
# What other tokenizers call them, for one that comes with no configuration.
_USUAL_NAMES = {
    "unk": ["[UNK]"],
    "bos": ["[CLS]", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>"],
    "eos": ["[SEP]", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"],
    "pad": ["[PAD]"],
    "mask": ["[MASK]"],
}
_MAX_BYTES = 512 << 20
_MODEL_FILES = ("tokenizer.json", "vocab.json", "merges.txt")
_CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_CONVERTED = ("vocab.txt", "*.model")  # WordPiece and SentencePiece, which transformers converts
MANY_UNKNOWN = 0.01  # Of the tokens
PREFIX_SPACE = "prefix_space"
"""The subfolder for words that are already split, of a tokenizer that has no first space."""


class SpecialIds(NamedTuple):
    """The ids of a tokenizer's special tokens."""

    unk: int
    bos: int
    eos: int
    pad: int
    mask: int


def find_tokenizer(name: str | Path) -> Path:
    """Return where a tokenizer is, given its path, 01_tokenizer's folder or a name on the Hub."""
    finish_publishing(path := Path(model_location(name)).expanduser())
    if path.exists() or path.is_absolute():
        inner = path / "tokenizer"
        return inner if inner.is_dir() and not tokenizer_files(path) else path
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    wanted = [*_MODEL_FILES, *_CONFIG_FILES, *_CONVERTED, "config.json"]
    try:
        with disable_progress_bars():
            return Path(snapshot_download(str(name), allow_patterns=wanted))
    except Exception as error:  # The Hub and its HTTP client each raise their own.
        raise InputError(
            f"{name}: no such file or folder, and the Hugging Face Hub did not give it "
            f"({str(error).strip().splitlines()[0]}). Check the path, or the name and the network."
        ) from None


def load_tokenizer(path: str | Path) -> Tokenizer:
    """Load `tokenizer.json`, or a folder with it, with GPT-2's two files, or with older ones.

    The result treats `<mask>` and its like in a text as text, and never pads, truncates or
    drops merges. Pass `add_special_tokens=False` to encode without BOS and EOS.
    """
    finish_publishing(path)
    try:
        tokenizer = _read(Path(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"{path}: not a tokenizer that can be loaded ({error}). Give a folder with a sound "
            "tokenizer.json, such as RUN_DIR/01_tokenizer/tokenizer or one from save_pretrained."
        ) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    return tokenizer


def _read(path: Path) -> Tokenizer:
    if (file := path if path.is_file() else path / "tokenizer.json").is_file():
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"{file.name} is larger than {_MAX_BYTES >> 20} MiB")
        return Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    if (path / "vocab.json").is_file() and (path / "merges.txt").is_file():
        tokenizer = Tokenizer(models.BPE.from_file(f"{path}/vocab.json", f"{path}/merges.txt"))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        usual, vocab = [*SPECIAL_TOKENS.values(), "<|endoftext|>"], tokenizer.get_vocab()
        tokenizer.add_special_tokens([name for name in usual if name in vocab])
        return tokenizer
    if not _present(path, _CONVERTED):
        raise ValueError("it holds no tokenizer.json" if path.is_dir() else "no such folder")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(path, trust_remote_code=False).backend_tokenizer


def tokenizer_files(path: str | Path) -> list[Path]:
    """Return the files that make up the tokenizer at `path`, and no model's weights beside them."""
    if (path := Path(path)).is_file():
        return [path, *_present(path.parent, _CONFIG_FILES)]
    own = _present(path, _MODEL_FILES) or _present(path, _CONVERTED)
    return own + _present(path, _CONFIG_FILES)


def files_of(names: Iterable[str]) -> list[str]:
    """Return the files of these folders and names on the Hub, which a stage records as inputs."""
    return [str(file) for name in names for file in tokenizer_files(find_tokenizer(name))]


def _present(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]


def vocabulary_size(tokenizer: Tokenizer) -> int:
    """Return one more than the greatest id, which exceeds the entries where ids have gaps."""
    return max(tokenizer.get_vocab().values(), default=-1) + 1


def unknown_id(tokenizer: Tokenizer) -> int | None:
    """Return the id that a tokenizer gives to text that it lacks, if it ever gives one."""
    if isinstance(tokenizer.model, models.Unigram):
        return json.loads(tokenizer.to_str())["model"]["unk_id"]
    return tokenizer.token_to_id(tokenizer.model.unk_token or "")


def warn_of_unknown(what: str, share: float) -> None:
    """Warn if a share of the tokens of `what` are unknown ones, and that is much."""
    if share > MANY_UNKNOWN:
        warn(
            f"{what}: {share:.1%} of the tokens are the unknown one, so that text is lost, and "
            "words look cheap. Use a tokenizer that knows this script."
        )


def decode_each(tokenizer: Tokenizer, ids: Iterable[int]) -> list[str]:
    """Return the text of each token, with the space before it. Part of a character is U+FFFD."""
    if not has_first_space(tokenizer):
        return tokenizer.decode_batch([[one] for one in ids], skip_special_tokens=False)
    decode = decoders.ByteLevel().decode  # Its own decoder would drop each token's space.
    return [decode([tokenizer.id_to_token(one) or ""]) for one in ids]


def offsets_with_spaces(encoding: Encoding) -> list[tuple[int, int]]:
    """Return each token's span with the space before it, for a text without BOS and EOS."""
    spans = pairwise([(0, 0), *encoding.offsets])
    return [(min(before, start), end) for (_, before), (start, end) in spans]


def special_tokens(path: str | Path, tokenizer: Tokenizer) -> dict[str, str]:
    """Return role -> token for the roles that the tokenizer loaded from `path` fills.

    Its configuration decides, then the usual names. A configured token that is not in the
    vocabulary, as when the file was copied from another tokenizer, is refused.
    """
    config: dict[str, Any] = {}
    for file in (one for one in tokenizer_files(path) if one.name in _CONFIG_FILES):
        try:
            config |= {key: one for key, one in json.loads(file.read_bytes()).items() if one}
        except (ValueError, AttributeError) as error:
            raise InputError(f"{file}: not a JSON object ({error}). Save it again.") from None
    config = {"bos_token": config.get("cls_token"), "eos_token": config.get("sep_token")} | config
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    found = {}
    for role, ours in SPECIAL_TOKENS.items():
        usual = next((name for name in (ours, *_USUAL_NAMES[role]) if name in added), None)
        if token := config.get(f"{role}_token") or usual:
            found[role] = str(token.get("content") if isinstance(token, dict) else token)
            if tokenizer.token_to_id(found[role]) is None:
                raise InputError(
                    f"{path}: its {role}_token {found[role]!r} is not in the vocabulary. Name one "
                    "of this tokenizer's own tokens in tokenizer_config.json."
                )
    return found


def special_ids(path: str | Path) -> SpecialIds:
    """Return the ids of the five special tokens; a tokenizer that lacks one is refused."""
    tokenizer = load_tokenizer(path)
    tokens = special_tokens(path, tokenizer)
    if missing := [role for role in _NEEDED if role not in tokens]:
        raise InputError(
            f"{path}: the tokenizer has no {' or '.join(missing)} token. Give it to 01_tokenizer "
            "as `tokenizer`, which adds what is missing, and use that stage's copy."
        )
    vocab = tokenizer.get_vocab()
    return SpecialIds(*(vocab[tokens.get(role, tokens["pad"])] for role in SPECIAL_TOKENS))


def tokenizer_fingerprint(path: str | Path) -> str:
    """Return a SHA-256 of what decides the ids; it survives copying and `save_pretrained`."""

    def settled(value: Any) -> Any:
        # A new release of tokenizers may write further options, switched off.
        if isinstance(value, dict):
            return {key: settled(one) for key, one in value.items() if one}
        return [settled(one) for one in value] if isinstance(value, list) else value

    spec = json.loads(load_tokenizer(path).to_str())
    model = spec["model"]
    entries = [model.pop("vocab", None), model.pop("merges", None)]
    added = sorted((token["id"], token["content"]) for token in spec["added_tokens"])
    rules = settled([spec["normalizer"], spec["pre_tokenizer"], model])
    return hashlib.sha256(json.dumps([rules, entries, added], sort_keys=True).encode()).hexdigest()


def add_special_tokens(tokenizer: Tokenizer, roles: Iterable[str]) -> None:
    """Give a tokenizer, which has its normaliser already, our tokens for these roles."""
    # A word's token carries the space before it, so the mask that stands for a word must too.
    # If it were found before normalising, what follows it would get a first space too.
    mask = AddedToken(MASK, lstrip=True, normalized=has_first_space(tokenizer), special=True)
    tokenizer.add_special_tokens([mask if one == "mask" else SPECIAL_TOKENS[one] for one in roles])


def frame_documents(tokenizer: Tokenizer, bos: str, eos: str) -> None:
    """Make the tokenizer put BOS and EOS around a text, as the bins have them."""
    tokenizer.post_processor = TemplateProcessing(
        single=[bos, "$A", eos],
        pair=[bos, "$A", eos, bos, "$B", eos],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in (bos, eos)],
    )


def adopt(path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Load a user's tokenizer, and add the special tokens that later stages need after its ids."""
    tokenizer = load_tokenizer(path)
    specials = special_tokens(path, tokenizer)
    if missing := [role for role in _NEEDED if role not in specials]:
        add_special_tokens(tokenizer, missing)
        specials |= {role: SPECIAL_TOKENS[role] for role in missing}
        added = ", ".join(specials[role] for role in missing)
        warn(f"{path} lacks special tokens, so this run's copy gains {added}. No other id changes.")
    if tokenizer.encode("").ids != [tokenizer.token_to_id(specials[r]) for r in ("bos", "eos")]:
        frame_documents(tokenizer, specials["bos"], specials["eos"])
    return tokenizer, specials


def save_tokenizer(
    tokenizer: Tokenizer, folder: Path, specials: Mapping[str, str] = SPECIAL_TOKENS, **options: Any
) -> None:
    """Write a folder that transformers 4 and 5 load as it is, with no class of ours.

    `options`, such as `model_max_length`, go into its configuration. A byte-level tokenizer gets
    offsets that begin at the word. One without the standard normal form also gets a twin in
    `prefix_space/` that puts a space before each text: transformers honours `add_prefix_space`
    only in classes that impose their own split pattern, which would change our ids.
    """
    config = {f"{role}_token": token for role, token in specials.items()} | options
    spec = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
    if has_first_space(tokenizer):
        spec["post_processor"] = _trimming(spec["post_processor"], adds_space=True)
        write_files(folder, spec, config | {"add_prefix_space": True})
        return
    if not (isinstance(tokenizer.decoder, decoders.ByteLevel) and tokenizer.pre_tokenizer):
        write_files(folder, spec, config)
        return
    adds_space = tokenizer.pre_tokenizer.pre_tokenize_str("a")[0][0] != "a"
    space = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
    steps = spec["pre_tokenizer"].get("pretokenizers", [spec["pre_tokenizer"]])
    twin = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [space, *steps]}}
    for path, change, spaced in [
        (folder, {}, adds_space),
        (folder / PREFIX_SPACE, {} if adds_space else twin, True),
    ]:
        trimmed = {"post_processor": _trimming(spec["post_processor"], spaced)}
        write_files(path, spec | change | trimmed, config | {"add_prefix_space": spaced})


def _trimming(processor: dict[str, Any] | None, adds_space: bool) -> dict[str, Any]:
    """Return the post-processor that also leaves spaces out of offsets, as RoBERTa's does."""
    trim = {"trim_offsets": True, "add_prefix_space": adds_space}
    if processor and processor["type"] == "RobertaProcessing":
        return processor | trim
    steps = processor.get("processors", [processor]) if processor else []
    others = [step for step in steps if step["type"] != "ByteLevel"]
    return {"type": "Sequence", "processors": [{"type": "ByteLevel", **trim}, *others]}


def write_files(folder: Path, spec: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Write `spec` as tokenizer.json, and a configuration with which transformers obeys it."""
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,  # It would drop the space in "a ." when decoding.
        "model_input_names": ["input_ids", "attention_mask"],
        **options,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_bytes(compact_json(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def compact_json(value: Any) -> bytes:
    """Return JSON in UTF-8 with no spaces, as a vocabulary is stored."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def save_auto_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save what `AutoTokenizer` gave, so that transformers 4 loads it too."""
    # transformers 5 would write this name for a tokenizer of no particular class, and 4 lacks it.
    # A model's own class may build its normaliser anew when it is loaded, and so lose ours.
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_normal = backend is not None and has_normalization(backend)
    if type(tokenizer).__name__ != "TokenizersBackend" and not is_normal:
        tokenizer.save_pretrained(folder)
        # It passes on the places that the first configuration named.
        config = json.loads((file := Path(folder, "tokenizer_config.json")).read_bytes())
        places = {key: public(config[key]) for key in config if key.endswith(("_file", "_path"))}
        file.write_text(json.dumps(config | places, indent=2) + "\n")
        return
    named = tokenizer.special_tokens_map.items()
    specials = {k.removesuffix("_token"): v for k, v in named if k.endswith("_token")}
    kept = ("model_max_length", "model_input_names", "padding_side", "truncation_side")
    options = {name: getattr(tokenizer, name) for name in kept}
    save_tokenizer(tokenizer.backend_tokenizer, folder, specials, **options)
