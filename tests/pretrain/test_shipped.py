"""The encoder in the package does what its card says, through stock libraries alone."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import ModelCard
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForMaskedLM, pipeline

from nawah_lib import Router, pretrained
from nawah_lib.evaluate import load_predictor

FOLDER = str(pretrained())
TRANSLATIONS = {
    "The river flows into the sea.": "يصب النهر في البحر.",
    "The team won the football match.": "فاز الفريق بمباراة كرة القدم.",
    "She studied medicine at the university.": "درست الطب في الجامعة.",
    "I want to buy a new car.": "أريد شراء سيارة جديدة.",
    "The weather is cold in winter.": "الطقس بارد في الشتاء.",
    "He wrote a book about history.": "ألف كتابا عن التاريخ.",
}


@pytest.fixture(scope="module")
def card():
    return ModelCard.load(pretrained() / "README.md")


@pytest.fixture(scope="module")
def encode():
    return SentenceTransformer(FOLDER, device="cpu").encode


def test_it_is_small_and_has_the_references_shape(card):
    assert sum(file.stat().st_size for file in pretrained().rglob("*")) < 20e6
    model = AutoModelForMaskedLM.from_pretrained(FOLDER)
    assert type(model).__name__ == "BertForMaskedLM" and model.dtype == torch.float32
    assert f"{model.num_parameters():,}" == "5,993,600" and "5,993,600" in card.text
    assert AutoModel.from_pretrained(FOLDER).config.num_hidden_layers == 8
    assert card.data.license == "cc-by-sa-4.0"


def test_it_fills_gaps():
    fill = pipeline("fill-mask", FOLDER, device="cpu")
    for text, word in [
        ("The city is one <mask> the oldest in the world.", "of"),
        ("The team won the game for the first <mask> in ten years.", "time"),
        ("He moved to the United <mask> in 1950.", "States"),
        ("تقع المدينة <mask> شمال البلاد.", "في"),
        ("فاز الفريق ببطولة كرة <mask> في العام الماضي.", "القدم"),
        ("سافر إلى الولايات <mask> الأمريكية.", "المتحدة"),
    ]:
        assert text.replace("<mask>", word) in [one["sequence"].strip() for one in fill(text)[:3]]


def test_translations_find_each_other_and_our_vectors_are_the_stock_ones(encode):
    english, arabic = encode([*TRANSLATIONS]), encode([*TRANSLATIONS.values()])
    assert list((english @ arabic.T).argmax(1)) == list(range(len(TRANSLATIONS)))
    ours = load_predictor("pretrained").vectors([*TRANSLATIONS])
    np.testing.assert_allclose(ours, english, atol=1e-4)


def test_it_has_the_cards_tatoeba_figure(shared, card, encode):
    path = shared / "data/parallel/tatoeba-test.tsv"
    pairs = pd.read_csv(path, sep="\t", quoting=3, keep_default_na=False)
    cosines, right = encode(list(pairs.ar)) @ encode(list(pairs.en)).T, np.arange(len(pairs))
    found = 50 * sum(np.mean(cosines.argmax(axis) == right) for axis in (0, 1))
    stated = float(re.search(r"\| Tatoeba top-1[^|]*\| \*\*([\d.]+)", card.text)[1])
    assert found == pytest.approx(stated, abs=0.5)


def test_the_readmes_router_routes_both_languages():
    routes = {"billing": ["payments and invoices", "فاتورتي مرتفعة"], "shipping": ["my parcel"]}
    answers = Router(routes).predict(["I was charged twice", "متى يصل الطرد؟"])
    assert list(answers.best_label) == ["billing", "shipping"]


def test_the_cards_code_runs(card, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)
    exec(code.replace('"path/to/this/folder"', repr(FOLDER)), {})
    assert "one of the oldest" in capsys.readouterr().out
