"""Add a memory to a stock transformers model, and save or load the two together."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from nawah_lib.ngram import files
from nawah_lib.ngram.addressing import canonical_token_ids
from nawah_lib.ngram.hooks import install_hooks
from nawah_lib.ngram.layer import NGramMemory
from nawah_lib.ngram.layout import MemoryConfig, whole_number
from nawah_lib.ngram.store import HostStore
from nawah_lib.ngram.tensorfile import TensorFile
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import MANIFEST_NAME
from nawah_lib.runs.publish import publishing
from nawah_lib.tokenizer.folder import load_tokenizer
from nawah_lib.training.models import loading

_BOS = "ngram_bos_token_id"
_NAME = "ngram_memory"


def attach_memory(model: Any, config: MemoryConfig, canonical: Any) -> NGramMemory:
    """Add a memory to a stock masked or causal model, in place, and return it.

    The model is then called, and generates, as before, once the memory has tables (`use_tables`).
    To train those, give `Trainer` a `TableCallback`, or call `memory.update(lr)` after each step.
    """
    layers, base = _layers(model), model.base_model
    if hasattr(base, _NAME):
        raise InputError("This model has an n-gram memory already.")
    index = whole_number("The memory's layer", config.layer, 0, len(layers) - 1)
    if config.read_right and any(getattr(part, "is_causal", False) for part in base.modules()):
        raise InputError("read_right would show a causal model its later tokens: turn it off.")
    bos = _bos_of(model.config)
    if bos is None or len(canonical) != model.config.vocab_size:
        raise InputError(
            "The memory needs canonical_token_ids(tokenizer, model.config.vocab_size), and "
            "model.config.bos_token_id. For a BERT, set that to tokenizer.cls_token_id."
        )
    memory = NGramMemory(config, model.config.hidden_size, canonical, bos)
    base.add_module(_NAME, memory.to(model.device, model.dtype).train(model.training))
    model.config.update(config.as_attributes() | {_BOS: bos})
    install_hooks(model, layers[index], memory)
    save_tables_with(model, memory)
    return memory


def save_tables_with(model: Any, memory: NGramMemory) -> None:
    """Make the model's `save_pretrained` write the tables too, which are none of its weights."""
    model.save_pretrained = partial(_save_pretrained, model, memory)


def _save_pretrained(
    model: Any, memory: NGramMemory, save_directory: str | Path, *given: Any, **more: Any
) -> None:
    type(model).save_pretrained(model, save_directory, *given, **more)
    tables, folder = memory.tables, Path(save_directory)
    if isinstance(tables, HostStore):
        tables.write(folder)
    elif tables and tables.file.path.parent.resolve() != folder.resolve():  # Else they are there.
        path, rows = folder / files.NGRAM_TABLES_FILE, files.in_blocks(tables.read, tables.layout)
        files.save_table_file(path, rows, tables.layout, tables.canonical, checksum=True)


def _bos_of(config: Any) -> Any:
    """Return the id that the memory began with. A Trainer may have changed the model's since."""
    return getattr(config, _BOS, getattr(config, "bos_token_id", None))


def memory_of(model: Any) -> NGramMemory | None:
    """Return the model's memory, if it has one."""
    return next((one for one in model.modules() if isinstance(one, NGramMemory)), None)


@torch.no_grad()
def gate_values(model: Any, input_ids: Tensor) -> Tensor:
    """Return [batch, length]: how far each token lets its memory in, from 0 to 1."""
    memory, seen = _with_tables(model), []
    hook = _layers(model)[memory.config.layer].register_forward_pre_hook(
        lambda _, args: seen.append(args[0]), prepend=True
    )
    try:
        model.base_model(input_ids.to(model.device))
    finally:
        hook.remove()
    return memory.gate(seen[0], memory.read(memory.address(input_ids))).squeeze(-1)


def save_memory_model(
    model: Any, tokenizer: Any, folder: str | Path, *, force: bool = False
) -> None:
    """Publish the model, its tokenizer and its tables as `folder`: all of them, or none.

    A host store writes all three of its files. A model that is there takes `force`, and then
    moves to `set-aside/`.
    """
    # The first release left no record of such a folder, which holds files alone.
    found = {"/" if one.is_dir() else one.name for one in Path(folder).glob("[!.]*")}
    ours = files.NGRAM_TABLES_FILE in found and not found & {"/", MANIFEST_NAME}
    how: dict[str, Any] = {"force": force, "ours": ours}
    with publishing(Path(folder), "ngram-model", protect="a trained model", **how) as new:
        write_memory_model(model, tokenizer, new)


def write_memory_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Do `save_memory_model`'s writing, into a new folder that the caller publishes."""
    memory = _with_tables(model)
    if not torch.equal(canonical_token_ids(tokenizer, len(memory.canonical)), memory.canonical):
        raise InputError("The memory was made with another tokenizer than the one to be saved.")
    model.save_pretrained(folder)
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
    else:
        tokenizer.save(str(folder / "tokenizer.json"))


def load_memory_model(
    folder: str | Path, *, ema: bool = False, in_memory: bool = False, verify: bool = True
) -> Any:
    """Load a saved model with its memory, ready to predict or generate.

    Rows are read from the table file as they are needed, unless `in_memory`. With `ema`, they
    come from the moving average of the tables. The file is first streamed through its checksum,
    which `verify=False` skips.
    """
    files.finish_save(folder := Path(folder))
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Give the folder of a saved model.")
    with loading(str(folder)):
        config = transformers.AutoConfig.from_pretrained(folder)
        kind = getattr(transformers, config.architectures[0])
        model, report = kind.from_pretrained(folder, output_loading_info=True)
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
    files.finish_save(folder := Path(folder))
    if not hasattr(model.config, "ngram_orders"):
        raise InputError(f"{folder} has no n-gram memory. Load it with transformers alone.")
    config = MemoryConfig.from_attributes(model.config)
    tokenizer = load_tokenizer(folder / "tokenizer.json")
    canonical = canonical_token_ids(tokenizer, model.config.vocab_size)
    tables = files.TableReader(
        folder / (files.NGRAM_TABLES_EMA_FILE if ema else files.NGRAM_TABLES_FILE),
        config.layout(_bos_of(model.config)),
        expected_canonical=canonical,
        in_memory=in_memory,
        verify=verify,
    )
    memory = attach_memory(model, config, canonical)
    memory.use_tables(tables)
    file = TensorFile(folder / "model.safetensors")
    has_head = f"{_NAME}.convolution" not in file.header
    prefix = f"{model.base_model_prefix}.{_NAME}" if has_head else _NAME
    for name, weight in memory.state_dict().items():
        file.copy_to(f"{prefix}.{name}", weight)
    return memory


def _with_tables(model: Any) -> NGramMemory:
    _layers(model)
    if (memory := memory_of(model)) is None or memory.tables is None:
        raise InputError("This model has no n-gram tables: call attach_memory and use_tables.")
    return memory


def _layers(model: Any) -> nn.ModuleList:
    for module in model.base_model.modules() if hasattr(model, "base_model") else ():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return module
    raise InputError(
        f"{type(model).__name__} is no transformers model with a list of layers. Make an "
        "NGramMemory one of its modules, as docs/ngram.md shows."
    )
