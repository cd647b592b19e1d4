"""Is the model any good? Scores of an encoder on labelled tasks, beside simple baselines."""

from nawah_lib.evaluate.card import write_model_card
from nawah_lib.evaluate.scores import conclusion, headline, plot_downstream, score_predictions
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.study import check_tasks, evaluate_encoder

__all__ = [
    "DownstreamSettings",
    "check_tasks",
    "conclusion",
    "evaluate_encoder",
    "headline",
    "plot_downstream",
    "score_predictions",
    "write_model_card",
]
