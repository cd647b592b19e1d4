"""Save a trained model with its tokenizer, as one folder that transformers loads."""

import json
from pathlib import Path

from transformers.utils import logging

from nawah_lib.pretrain.job import MaskedJob
from nawah_lib.runs.files import write_json
from nawah_lib.tokenizer.folder import load_tokenizer, save_tokenizer, special_tokens


def export_model(job: MaskedJob, folder: Path) -> None:
    """Write the model and the tokenizer into `folder`."""
    logging.disable_progress_bar()
    job.export(folder)
    source = str(job.data.tokenizer_dir)
    tokenizer = load_tokenizer(source)
    save_tokenizer(tokenizer, folder, special_tokens(source, tokenizer))
    # Positions past seq_len were never trained, so `truncation=True` stops there.
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    write_json(path, {**config, "model_max_length": job.settings.seq_len})
