"""Train a memory's tables under transformers' `Trainer`."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from nawah_lib.ngram.files import NGRAM_OPTIMIZER_FILE
from nawah_lib.ngram.layer import NGramMemory
from nawah_lib.ngram.model import save_tables_with
from nawah_lib.ngram.store import HostStore
from nawah_lib.runs.errors import InputError


class TableCallback(TrainerCallback):
    """Has transformers' `Trainer` train, save and resume the tables of its model's memory.

    A memory with no tables gets a store of zeros, and a loaded one a store that starts as its file.
    `resume_from` is the checkpoint given to `train`, where that is not in the `output_dir`.
    """

    def __init__(self, resume_from: str | Path | None = None) -> None:
        self.resume_from = resume_from

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model = given["model"]
        if len(found := [one for one in model.modules() if isinstance(one, NGramMemory)]) != 1:
            raise InputError(f"TableCallback needs a model with one NGramMemory, not {len(found)}.")
        if args.fp16:
            raise InputError("fp16's scaled gradients would overflow the n-gram tables. Use bf16.")
        (self.memory,) = found
        if not isinstance(store := self.memory.tables, HostStore):
            loaded, store = store, HostStore(self.memory.layout, self.memory.canonical)
            if loaded is not None:
                store.start_from(loaded.file.path)
            self.memory.use_tables(store)
        self.store, store.device = store, args.device
        if state.global_step:
            folder = Path(self.resume_from or _checkpoint(args, state))
            if not (folder / NGRAM_OPTIMIZER_FILE).is_file():
                raise InputError(
                    f"{folder} has no n-gram tables to resume from. Name the checkpoint that the "
                    "Trainer resumes, as in TableCallback(resume_from=PATH)."
                )
            store.load(folder)
        if hasattr(model, "save_pretrained"):  # It may be a wrapper, such as PEFT's.
            save_tables_with(model, self.memory)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.memory.trains_tables:
            self.memory.update(given["optimizer"].param_groups[0]["lr"])

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.should_save and not hasattr(given["model"], "save_pretrained"):
            self.store.write(_checkpoint(args, state))

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self.store.load(state.best_model_checkpoint)


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")
