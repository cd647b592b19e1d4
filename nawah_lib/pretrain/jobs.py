"""Choose the job that a run's settings ask for."""

from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.job import MaskedJob
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.stages.pretrain.settings import PretrainSettings


def make_job(
    settings: PretrainSettings, data: Data, steps: int, recipe: Recipe | None = None
) -> MaskedJob:
    """Return a new job, with an n-gram memory if the settings have one."""
    if settings.ngram_memory:
        from nawah_lib.pretrain.memory import MemoryJob

        return MemoryJob(settings, data, steps, recipe)
    return MaskedJob(settings, data, steps, recipe)
