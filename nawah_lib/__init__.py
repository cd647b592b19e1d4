"""Nawah: from Arabic and English text to tokenizers, token bins and small models.

These are the names that a notebook starts with. Each is imported when it is first used.
"""

import os
import warnings

from nawah_lib.runs import lazy_names

_MODULES = {
    "stages.tokenizer.settings": ["TokenizerSettings"],
    "stages.tokenizer.stage": ["build_tokenizer"],
    "stages.bins.settings": ["BinsSettings"],
    "stages.bins.stage": ["build_bins"],
    "stages.split.settings": ["SplitSettings"],
    "stages.split.stage": ["split_bins"],
    "stages.pretrain.settings": ["PretrainSettings"],
    "stages.pretrain.data": ["load_data"],
    "stages.pretrain.stage": ["run_pretraining"],
    "stages.ngram.settings": ["NGramSettings"],
    "stages.ngram.stage": ["run_ablation"],
    "stages.lora_probe.settings": ["ProbeSettings"],
    "stages.lora_probe.stage": ["run_lora_probe"],
    "stages.tables.settings": ["TablesSettings"],
    "stages.tables.stage": ["build_tables"],
    "pretrain.method": [
        *("IGNORE", "Method", "as_batch", "masked_logits", "train_step"),
        *("bert", "mask_tokens", "masked_loss", "contrastive_loss", "recipe_optimizers"),
    ],
    "pipeline.plan": ["prepare"],
    "evaluate.router": ["Router"],
    "experiments": ["sweep"],
    "runs.display": ["show_table", "show_tokens"],
    "runs.figures": ["show_figure"],
    "runs.files": ["pretrained"],
    "runs.errors": ["InputError"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)

# By default an OpenMP thread spins for milliseconds while it waits, on the core that the thread
# which it waits for could use. The runtimes read these as torch loads them.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # As a power of two, in cycles
# transformers imports tqdm, which in a notebook asks for widgets that our progress does not need.
warnings.filterwarnings("ignore", "IProgress not found")
