"""A tiny encoder and a tiny task, for the tests of scoring."""

import csv
import zipfile

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from nawah_lib.evaluate import DownstreamSettings

LABELS = ["=cmd", "health", "sport"]
STEMS = {"ar": "ك", "en": "w"}
WORDS = [f"{stem}{number}" for stem in STEMS.values() for number in range(60)]
CPU = torch.device("cpu")
LIGHT = DownstreamSettings(seeds=1, epochs=1, batch_size=32, noise=1)


def save_encoder(folder, kind="bert", knowing=False, layers=1):
    """A tiny encoder. A knowing one has learnt that word n belongs to label n % 3."""
    vocabulary = {word: i for i, word in enumerate(["<unk>", "<pad>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", pad_token="<pad>"
    ).save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2}
    shape |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 32}
    if kind == "modernbert":
        shape |= dict.fromkeys(f"{role}_token_id" for role in ("bos", "eos", "cls", "sep"))
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(vocabulary), pad_token_id=1, max_position_embeddings=16, **shape
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    if knowing:
        model.get_input_embeddings().weight.data[2:, :3] += torch.eye(3).repeat(40, 1)
    model.save_pretrained(folder)
    return folder


def skip_png(monkeypatch):
    """Rendering the figure is slow, and test_evaluate.py covers it."""
    monkeypatch.setattr("nawah_lib.evaluate.report.plot_downstream", lambda _: None)
    monkeypatch.setattr("nawah_lib.evaluate.report.save_figure", lambda _, path: path.touch())


def windows(backbone, texts):
    """The first window of each text, which is what truncation leaves."""
    return [own[0] for own in backbone.windows(texts)]


def write(path, rows, header=("text", "label"), **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def write_task(folder, language, split, count, shift=0):
    """Each text has words of its label; a test also has those that training never saw."""
    random = np.random.default_rng([count, ord(language[0])])
    path = folder / f"toy-{language}-{split}.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label in np.resize([0, 1, 2, 2], count):
            numbers = 3 * random.integers(20 if split == "test" else 10, size=random.integers(3, 8))
            text = " ".join(f"{STEMS[language]}{n + label}" for n in numbers)
            writer.writerow([text, LABELS[(label + shift) % 3]])
    return path


def write_english(folder, shift=0):
    return [write_task(folder, "en", "train", 64), write_task(folder, "en", "test", 40, shift)]


def write_xlsx(path, **sheets):
    def cell(value):
        text = f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return text if isinstance(value, str) else f"<c><v>{value}</v></c>"

    listed = "".join(f'<sheet name="{name}" sheetId="1" r:id="{name}"/>' for name in sheets)
    links = "".join(
        f'<Relationship Id="{n}" Target="worksheets/{n}.xml" Type="x/worksheet"/>' for n in sheets
    )
    with zipfile.ZipFile(path, "w") as book:
        root = '<Relationship Id="a" Target="xl/workbook.xml" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"/>'
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        book.writestr("xl/workbook.xml", f"<workbook><sheets>{listed}</sheets></workbook>")
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            sheet = f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            book.writestr(f"xl/worksheets/{name}.xml", sheet)
    return path


def stock_accuracy(folder, test_file):
    rows = pd.read_csv(test_file)
    answers = transformers.pipeline("text-classification", model=str(folder), device="cpu")(
        list(rows.text), truncation=True
    )
    return np.mean([answer["label"] for answer in answers] == rows.label)
