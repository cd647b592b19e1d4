"""Score an encoder on labelled tasks beside baselines, and ship the classifier that it becomes."""

from nawah_lib.runs import lazy_names

_MODULES = {
    "settings": ["DownstreamSettings"],
    "files": ["task_files"],
    "tasks": ["load_tasks"],
    "routes": ["read_routes"],
    "router": ["Router"],
    "study": ["check_tasks"],
    "scoring": ["evaluate_encoder"],
    "verdict": ["conclusion", "headline"],
    "scores": ["plot_downstream", "score_predictions", "score_table"],
    "masked": ["held_out_loss"],
    "card": ["write_model_card"],
    "calibration": ["Calibration", "calibrate"],
    "predictor": ["Predictor", "load_predictor"],
    "serve": ["predict_file"],
    "export": ["describe_export", "export_model"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
