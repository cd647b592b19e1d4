"""The stages, in the order in which they run. Their code is imported only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name

from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.settings import StageSettings


@dataclass(frozen=True)
class StageCode:
    """Where a stage's settings class and entry function are, each as `module:name`."""

    settings: str
    entry: str
    protects: str = ""  # What other settings or inputs may replace only with `force`


STAGES = {
    "01_tokenizer": StageCode(
        "nawah_lib.tokenizer.settings:TokenizerSettings",
        "nawah_lib.tokenizer.stage:build_tokenizer",
    ),
    "02_bins": StageCode(
        "nawah_lib.bins.settings:BinsSettings",
        "nawah_lib.bins.stage:build_bins",
    ),
    "03_split": StageCode(
        "nawah_lib.bins.split_settings:SplitSettings",
        "nawah_lib.bins.split_stage:split_bins",
    ),
    "04_pretrain": StageCode(
        "nawah_lib.pretrain.settings:PretrainSettings",
        "nawah_lib.studies.pretraining:run_pretraining",
        protects="a trained model",
    ),
    "05_ngram": StageCode(
        "nawah_lib.studies.ablation.settings:NGramSettings",
        "nawah_lib.studies.ablation.stage:run_ablation",
        protects="trained tables",
    ),
    "06_lora_probe": StageCode(
        "nawah_lib.onebit.settings:ProbeSettings",
        "nawah_lib.onebit.stage:run_lora_probe",
    ),
    "07_tables": StageCode(
        "nawah_lib.studies.tables.settings:TablesSettings",
        "nawah_lib.studies.tables.stage:build_tables",
    ),
}


def settings_class(stage: str) -> type[StageSettings]:
    """Return a stage's settings class, which imports nothing heavy."""
    return resolve_name(STAGES[stage].settings)


def entry_function(stage: str) -> Callable[[StageSettings], Manifest]:
    """Return the function that builds a stage."""
    return resolve_name(STAGES[stage].entry)


def find_stage(text: str) -> str:
    """Return the stage that `4`, `04`, `pretrain`, `04_pretrain` or its notebook's path names."""
    wanted = text.rpartition("/")[2].removesuffix(".ipynb")
    for stage in STAGES:
        number, _, word = stage.partition("_")
        if wanted in (stage, word, number, number.lstrip("0")):
            return stage
    raise InputError(f"There is no notebook {text!r}. {nearest(wanted, STAGES)}")
