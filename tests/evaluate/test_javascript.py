"""An export's folder loads in transformers.js with its defaults, and gives our answers."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from nawah_lib import pretrained
from nawah_lib.evaluate import export_model, load_predictor
from nawah_lib.evaluate.calibration import Calibration
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.finetune import LinearClassifier
from nawah_lib.evaluate.linear import Linear
from nawah_lib.evaluate.saved import save_classifier

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
INSTALLED = CACHE / "nawah" / "transformers.js-4.3.2"  # By .ci/run
TEXTS = ["Where is my card?", "أَيْنَ بطـــاقتي؟ ١٢٣ 12345", " ﺃﻳﻦ\xa0it's  <mask> </s> a😀b\n"]


@pytest.mark.release
@pytest.mark.skipif(not (INSTALLED / "node_modules").is_dir(), reason="needs transformers.js")
def test_a_classifier_and_the_shipped_encoder_run_under_node(tmp_path):
    backbone = Backbone("pretrained", 32, torch.device("cpu"))
    head = Linear(np.random.default_rng(0).normal(size=(3, backbone.width)) / 8, np.zeros(3))
    classifier = LinearClassifier(backbone.build(layers=2), head)
    save_classifier(classifier, backbone, ["a", "b", "c"], tmp_path / "saved", Calibration())
    export_model(tmp_path / "saved", tmp_path / "classifier", int8=True, texts=TEXTS)
    export_model("pretrained", tmp_path / "encoder", texts=TEXTS)
    calls = [
        *(("text-classification", "classifier", [text], {}) for text in TEXTS),
        ("feature-extraction", "encoder", TEXTS, {"pooling": "mean"}),
    ]
    asked = [
        {"task": task, "folder": str(tmp_path / name), "texts": texts, "options": options}
        for task, name, texts, options in calls
    ]
    command = ["node", Path(__file__).with_name("transformers.mjs"), INSTALLED]
    printed = subprocess.check_output(command, input=json.dumps(asked).encode())
    *labelled, embedded = json.loads(printed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained(), split_special_tokens=True)
    assert embedded["ids"] == tokenizer(TEXTS).input_ids
    expected = load_predictor("pretrained").outputs(TEXTS)
    np.testing.assert_allclose(embedded["outputs"], expected, atol=1e-4)
    ours, theirs = (
        load_predictor(tmp_path / "classifier").predict(TEXTS),
        [one["outputs"][0] for one in labelled],
    )
    assert [one["label"] for one in theirs] == list(ours.best_label)
    np.testing.assert_allclose([one["score"] for one in theirs], ours.confidence, atol=5e-3)
