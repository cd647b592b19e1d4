"""Run a memory inside a stock transformers model, and save or load the two together."""

from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import Cache

from nawah_lib.ngram.addressing import canonical_token_ids
from nawah_lib.ngram.files import (
    EMA_FILE,
    MODEL_SET,
    TABLES_FILE,
    Blocks,
    RowSource,
    TableReader,
    TensorFile,
    finish_save,
    save_table_file,
    saving_together,
)
from nawah_lib.ngram.layer import MemoryConfig, NGramMemory
from nawah_lib.ngram.layout import whole_number
from nawah_lib.ngram.store import HostStore
from nawah_lib.runs.errors import InputError

_NAME = "ngram_memory"
_COPY_ROWS = 2**16


@dataclass(frozen=True)
class _Past:
    """What the memory remembers of the tokens in a cache. It travels on that cache."""

    length: int
    history: Tensor  # (batch, max_order - 1) canonical ids
    tail: Tensor | None  # (batch, kernel_size - 1, hidden) inputs of the convolution


@dataclass
class _Call:
    """One forward pass. It goes down with the keyword arguments, so that the model keeps none."""

    embeddings: Tensor
    keep: Tensor | None
    tail: Tensor | None
    after: _Past
    alone: bool  # Nothing comes before or after it, and it has no padding.
    done: bool = False


def install_hooks(model: Any, layer: nn.Module, memory: NGramMemory) -> None:
    """Make `model` add `memory` to the input of `layer`."""
    hooks = _Hooks(memory)
    model.base_model.register_forward_pre_hook(hooks.before_model, with_kwargs=True)
    layer.register_forward_pre_hook(hooks.before_layer, with_kwargs=True)
    model.base_model.register_forward_hook(hooks.after_model, with_kwargs=True)
    model._reorder_cache = _reorder  # Beam search calls this, where a model has it


class _Hooks:
    def __init__(self, memory: NGramMemory) -> None:
        self.memory = memory

    def before_model(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
        memory, kwargs = self.memory, dict(kwargs)
        given = dict(zip(signature(model.forward).parameters, args, strict=False)) | kwargs
        input_ids, keep = given.get("input_ids"), given.get("attention_mask")
        if input_ids is None:
            raise InputError("An n-gram memory hashes ids: pass input_ids, not inputs_embeds.")
        batch, length = input_ids.shape
        if keep is not None:
            if not isinstance(keep, Tensor) or keep.ndim != 2:
                raise InputError(
                    "An n-gram memory needs a [batch, length] attention_mask to find the padding; "
                    "use the default dynamic cache."
                )
            keep = keep[:, keep.shape[1] - length :]
        past = self._past(cache := _find_cache(list(given.values())), batch)
        reach = past.history.shape[1]
        ids = torch.cat([past.history, memory.canonical_ids(input_ids, keep)], dim=1)
        embeddings = kwargs.pop("ngram_embeddings", None)
        if embeddings is None:
            # Hashed behind its history, a piece has the rows of the whole, across a BOS too.
            embeddings = memory.fetch_rows(memory.address_canonical(ids)[:, reach:])
        after = _Past(past.length + length, ids[:, length:], None)
        alone = given.get("use_cache") is False and keep is None and cache is None
        return args, kwargs | {"ngram_call": _Call(embeddings, keep, past.tail, after, alone)}

    def before_layer(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
        kwargs = dict(kwargs)
        call = kwargs.pop("ngram_call", None)
        if call is None:  # A hand-written forward pass calls the layer, and the memory, itself
            return args, kwargs
        if call.alone:  # As a module, so that hooks on it and a replaced `forward` count
            hidden, tail = self.memory(args[0], call.embeddings), None
        else:
            hidden, tail = self.memory.continue_from(call.tail, args[0], call.embeddings, call.keep)
        call.after, call.done = replace(call.after, tail=tail), True
        return (hidden, *args[1:]), kwargs

    def after_model(self, model: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        call = kwargs["ngram_call"]
        if not call.done:
            raise InputError(
                f"{type(model).__name__} does not pass keyword arguments on to its layers, so the "
                "n-gram memory cannot run in it. BERT, Llama and GPT-2 do."
            )
        results = output.values() if isinstance(output, dict) else output
        if (cache := _find_cache([*results, *args, *kwargs.values()])) is not None:
            cache.ngram_past = call.after

    def _past(self, cache: Any, batch: int) -> _Past:
        layout = self.memory.layout
        if cache is None or cache.get_seq_length() == 0:
            return _Past(0, torch.full((batch, layout.max_order - 1), layout.pad_token_id), None)
        past = getattr(cache, "ngram_past", None)
        if past is None or (past.length, len(past.history)) != (cache.get_seq_length(), batch):
            raise InputError(
                "This cache was cropped, resized or filled by another model, so the n-gram "
                "memory's history no longer matches it. Start from an empty cache."
            )
        return past


def _find_cache(values: list[Any]) -> Any:
    return next((value for value in values if isinstance(value, Cache)), None)


def _reorder(cache: Any, beams: Tensor) -> Any:
    cache.reorder_cache(beams)
    past = cache.ngram_past
    cache.ngram_past = _Past(past.length, past.history[beams.cpu()], past.tail[beams])
    return cache


def attach_memory(model: Any, config: MemoryConfig, canonical: Any) -> NGramMemory:
    """Add a memory to a stock masked or causal model, in place, and return it.

    The model is then called, and generates, as before, once the memory has tables (`use_tables`).
    To train those, give `Trainer` a `TableCallback`, or call `memory.update(lr)` after each step.
    """
    _require_stock(model)
    base, layers = model.base_model, _layers(model)
    if hasattr(base, _NAME):
        raise InputError("This model has an n-gram memory already.")
    index = whole_number("The memory's layer", config.layer, 0, len(layers) - 1)
    if config.read_right and any(getattr(part, "is_causal", False) for part in base.modules()):
        raise InputError("read_right would show a causal model its later tokens: turn it off.")
    if len(canonical) != model.config.vocab_size:
        raise InputError(
            f"There are {len(canonical)} canonical ids for a vocabulary of "
            f"{model.config.vocab_size}. Use canonical_token_ids(tokenizer, config.vocab_size)."
        )
    if (bos := getattr(model.config, "bos_token_id", None)) is None:
        raise InputError(
            "The model's config has no bos_token_id, which tells the memory where a text starts. "
            "For a BERT, set model.config.bos_token_id = tokenizer.cls_token_id."
        )
    memory = NGramMemory(config, model.config.hidden_size, canonical, bos)
    base.add_module(_NAME, memory.to(model.device, model.dtype).train(model.training))
    model.config.update(config.as_attributes())
    install_hooks(model, layers[index], memory)
    return memory


def memory_of(model: Any) -> NGramMemory | None:
    """Return the model's memory, if it has one."""
    return next((one for one in model.modules() if isinstance(one, NGramMemory)), None)


@torch.no_grad()
def gate_values(model: Any, input_ids: Tensor) -> Tensor:
    """Return [batch, length]: how far each token lets its memory in, from 0 to 1."""
    memory, seen = _required_memory(model), []
    hook = _layers(model)[memory.config.layer].register_forward_pre_hook(
        lambda _, args: seen.append(args[0]), prepend=True
    )
    try:
        model.base_model(input_ids.to(model.device))
    finally:
        hook.remove()
    return memory.gate(seen[0], memory.read(memory.address(input_ids))).squeeze(-1)


def save_memory_model(model: Any, tokenizer: Any, folder: str | Path) -> None:
    """Write the model, its tokenizer and its tables into `folder`: all of them, or none.

    A host store writes all three of its files. Files that are not ours stay, or are set aside.
    """
    target, memory = Path(folder), _required_memory(model)
    if (target / EMA_FILE).exists() and not isinstance(memory.tables, HostStore):
        raise InputError(
            f"{target} holds the EMA and optimiser of a training run, which would no longer "
            "belong to the model. Choose a new folder."
        )
    with saving_together(target, MODEL_SET) as partial:
        write_memory_model(model, tokenizer, partial)


def write_memory_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Do `save_memory_model`'s writing, into a new folder that the caller publishes."""
    memory = _required_memory(model)
    if memory.tables is None:
        raise InputError("The memory has no tables to save: give it some with use_tables.")
    if not torch.equal(canonical_token_ids(tokenizer, len(memory.canonical)), memory.canonical):
        raise InputError("The memory was made with another tokenizer than the one to be saved.")
    try:
        model.save_pretrained(folder)
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)
        else:
            tokenizer.save(str(folder / "tokenizer.json"))
    except Exception as error:
        if type(error) not in (SafetensorError, Exception):  # The latter is from tokenizers.
            raise
        raise InputError(
            f"{folder}: the model could not be written ({error}). "
            "Free some space and run the same command again; finished work is kept."
        ) from error
    _save_tables(memory.tables, folder)


def load_memory_model(
    folder: str | Path, *, ema: bool = False, in_memory: bool = False, verify: bool = True
) -> Any:
    """Load a saved model with its memory, ready to predict or generate.

    Rows are read from the table file as they are needed, unless `in_memory`. With `ema`, they
    come from the moving average of the tables. The file is first streamed through its checksum,
    which `verify=False` skips.
    """
    folder = Path(folder)
    finish_save(folder)
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Give the folder of a saved model.")
    config = transformers.AutoConfig.from_pretrained(folder)
    if not hasattr(config, "ngram_orders"):
        raise InputError(f"{folder} has no n-gram memory. Load it with transformers instead.")
    TensorFile(folder / "model.safetensors").close()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would call the memory's weights unexpected
    try:
        kind = getattr(transformers, config.architectures[0])
        model, report = kind.from_pretrained(folder, output_loading_info=True)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder / 'model.safetensors'} lacks {missing[0]}. Save it again.")
    attach_saved_memory(model, folder, ema=ema, in_memory=in_memory, verify=verify)
    return model


def attach_saved_memory(
    model: Any,
    folder: str | Path,
    *,
    ema: bool = False,
    in_memory: bool = False,
    verify: bool = True,
) -> NGramMemory:
    """Give the memory saved in `folder` to a model loaded from it with any head, or none."""
    from tokenizers import Tokenizer

    folder = Path(folder)
    finish_save(folder)
    config = MemoryConfig.from_attributes(model.config)
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing more specific
        raise InputError(
            f"{folder / 'tokenizer.json'} cannot be read ({error}). The memory is checked against "
            "its tokenizer, so restore the file."
        ) from None
    canonical = canonical_token_ids(tokenizer, model.config.vocab_size)
    tables = TableReader(
        folder / (EMA_FILE if ema else TABLES_FILE),
        config.layout(model.config.bos_token_id),
        expected_canonical=canonical,
        in_memory=in_memory,
        verify=verify,
    )
    memory = attach_memory(model, config, canonical)
    memory.use_tables(tables)
    with TensorFile(folder / "model.safetensors") as file:
        prefix = (
            f"{_NAME}." if f"{_NAME}.convolution" in file else f"{model.base_model_prefix}.{_NAME}."
        )
        weights = {name: file.read(prefix + name) for name in memory.state_dict()}
    try:
        memory.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{folder}: config.json does not match the weights. {error}") from None
    return memory


def _save_tables(tables: RowSource, folder: Path) -> None:
    if isinstance(tables, HostStore):
        tables.write(folder)
        return
    count, dim = tables.layout.total_rows, tables.layout.embedding_dim
    blocks = (
        tables.read(torch.arange(start, min(start + _COPY_ROWS, count))).float()
        for start in range(0, count, _COPY_ROWS)
    )
    content = Blocks((count, dim), torch.float32, blocks)
    save_table_file(folder / TABLES_FILE, content, tables.layout, tables.canonical, checksum=True)


def _require_stock(model: Any) -> None:
    if not hasattr(model, "base_model"):
        raise InputError(
            f"{type(model).__name__} is no transformers model, so its layers cannot be found. Make "
            "an NGramMemory one of its modules, and call memory(hidden, memory.fetch(input_ids)) "
            "in its forward; memory.tables.save(folder) saves the tables. docs/ngram.md has an "
            "example."
        )


def _required_memory(model: Any) -> NGramMemory:
    _require_stock(model)
    if (memory := memory_of(model)) is None:
        raise InputError("This model has no n-gram memory: add one with attach_memory.")
    return memory


def _layers(model: Any) -> nn.ModuleList:
    for module in model.base_model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return module
    raise InputError(f"{type(model).__name__} has no list of layers to add a memory to.")
