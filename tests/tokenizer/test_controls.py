"""Other people's tokenizers: `nawah tokenizers`, and as controls and inputs of the stages."""

import json
import shutil
from itertools import accumulate

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from nawah_lib import BinsSettings, TokenizerSettings, build_bins, build_tokenizer
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora, sample_gold
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.stages.tokenizer.results import conclusion
from nawah_lib.tokenizer.controls import load_tokenizers, score_tokenizers
from nawah_lib.tokenizer.gold import GoldWords
from nawah_lib.tokenizer.lexicon import read_lexicon

(ARABIC,), (ENGLISH,) = sample_corpora().values()
KINDS = {
    "wordpiece": (models.WordPiece(unk_token="[UNK]"), trainers.WordPieceTrainer, {}),
    "unigram": (models.Unigram(), trainers.UnigramTrainer, {"unk_token": "[UNK]"}),
    "bpe": (models.BPE(), trainers.BpeTrainer, {}),  # It has no unknown token, and drops text.
}


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    """A folder with a tokenizer of each kind, none of which has seen Arabic."""
    root = tmp_path_factory.mktemp("english")
    for name, (model, trainer, options) in KINDS.items():
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.Lowercase()
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        if name == "unigram":  # As XLM-R, whose lone marker has the offsets of the next letter
            steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        options |= {"vocab_size": 400, "special_tokens": ["[UNK]"], "show_progress": False}
        tokenizer.train_from_iterator(documents(ENGLISH), trainer(**options))
        (root / name).mkdir()
        tokenizer.save(str(root / name / "tokenizer.json"))
    return root


def f1_by_spelling(tokenizer, lexicon):
    """Find the boundaries from the tokens' own letters, with no offsets."""
    right = total = 0
    for word, morphs in lexicon.items():
        pieces = [one.lstrip("#▁") for one in tokenizer.encode(word).tokens]
        assert "".join(pieces) == word.lower()
        ours, true = (set(accumulate(map(len, one[:-1]))) - {0} for one in (pieces, morphs))
        right, total = right + len(ours & true), total + len(ours) + len(true)
    return 2 * right / total


def test_any_kind_is_scored_on_any_text(english, nawah, tmp_path):
    (tmp_path / "saudi.tsv").write_text("label\ttext\ncard\tوين بطاقتي ya\n", encoding="utf-8")
    names, gold = [english / name for name in KINDS], sample_gold()["en"]
    out = tmp_path / "out"
    texts = ["--text", f"en={ENGLISH}", f"saudi={tmp_path}/saudi.tsv"]
    printed = nawah("tokenizers", *names, *texts, "--gold", f"en={gold}", "-o", out)
    assert "model-labelled" in printed and printed.count("are the unknown one") == 3
    table = read_csv(out / "tokenizers.csv")
    assert [*table][:5] == ["tokenizer", "text", "fertility", "unknown_share", "boundary_f1"]
    assert (out / "tokenizers.png").is_file()
    passages = list(documents(ENGLISH))
    for name, (_, rows) in zip(names, table.groupby("tokenizer", sort=False), strict=True):
        tokenizer, rows = Tokenizer.from_file(f"{name}/tokenizer.json"), rows.set_index("text")
        tokens = sum(map(len, tokenizer.encode_batch(passages)))
        assert rows.fertility["en"] == pytest.approx(tokens / len(" ".join(passages).split()))
        assert rows.unknown_share["en"] == 0 and 0.2 < rows.unknown_share["saudi"] < 1
        assert rows.boundary_f1["en"] == pytest.approx(
            f1_by_spelling(tokenizer, read_lexicon([gold]))
        )
        assert rows.boundary_f1.isna()["saudi"]
    assert str(english) not in (out / "tokenizers.csv").read_text()
    nawah("figures", out)
    assert (out / "tokenizers.pdf").read_bytes().startswith(b"%PDF")
    assert "--text" in nawah("tokenizers", names[0], status=1)
    assert "nowhere" in nawah("tokenizers", tmp_path / "nowhere", *texts, "-o", out, status=1)
    assert (out / "tokenizers.pdf").exists()


def test_no_comparison_erases_another_and_namesakes_stay_apart(
    english, nawah, tmp_path, monkeypatch
):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    first, second = (
        shutil.copytree(english / k, tmp_path / k / "mine") for k in ("bpe", "unigram")
    )
    for names in ([first], [second], [first, second]):
        nawah("tokenizers", *names, "--gold", f"en={sample_gold()['en']}")
    tables = sorted(map(read_csv, project.glob("outputs/tokenizers/*/tokenizers.csv")), key=len)
    assert [table.tokenizer.nunique() for table in tables] == [1, 1, 2]
    assert set(tables[2].boundary_f1) == {table.boundary_f1[0] for table in tables[:2]}


def test_a_boundary_inside_a_letter_is_found_and_wrong():
    vocab = {symbol: n for n, symbol in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    gold = {"x": GoldWords.pack({"وله": ("و", "له"), "€a": ("€", "a")})}
    (row,) = score_tokenizers({"bytes": tokenizer}, {}, gold).itertuples()
    assert (row.boundary_recall, row.boundary_precision) == (1, 2 / (5 + 3))


@pytest.fixture
def hub(english, monkeypatch):
    """Serves the local tokenizers under the names `someone/KIND`."""

    def download(name, allow_patterns):
        assert "tokenizer.json" in allow_patterns and "*.safetensors" not in allow_patterns
        if not (folder := english / name.removeprefix("someone/")).is_dir():
            raise OSError("404")
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)


def test_unknown_tokens_show_in_01_and_02_and_verify(hub, no_drawing, nawah, tmp_path, capsys):
    given = {"run_dir": tmp_path, "tokenizer": "someone/wordpiece", "controls": "someone/unigram"}
    result = build_tokenizer(TokenizerSettings(**given))
    table = result.table("fertility").set_index(["tokenizer", "language"]).unknown_share
    assert table["given", "ar"] > 0.8 and table["someone/unigram", "ar"] > 0.3
    assert table["given", "en"] < 0.01
    assert result.metrics["headline"]["Share of unknown tokens, Arabic"] > 0.8
    _, arabic, english_, *_ = conclusion(result.table("fertility"), result.metrics).splitlines()
    assert "% unknown" in arabic and "no verdict" in arabic and "no verdict" not in english_

    capsys.readouterr()
    bins = build_bins(BinsSettings(run_dir=tmp_path))
    warnings = capsys.readouterr().err
    assert "ar: " in warnings and warnings.count("are the unknown one") == 1
    tokens = [
        t
        for one in Tokenizer.from_file(f"{result.folder}/tokenizer/tokenizer.json").encode_batch(
            list(documents(ARABIC)), add_special_tokens=False
        )
        for t in one.tokens
    ]
    assert bins.table("bins").unknown_share[0] == pytest.approx(tokens.count("[UNK]") / len(tokens))
    assert "unknown one" in nawah("verify", bins.folder / "ar", "--tokenizer", result.folder)
    flags = ["--text", f"en={ENGLISH}", "-o", tmp_path / "out"]
    printed = nawah("tokenizers", "someone/else", *flags, status=1)
    assert "someone/else" in printed and "Hub" in printed


def test_02_warns_of_text_that_a_tokenizer_drops(english, no_drawing, tmp_path, capsys):
    build_tokenizer(TokenizerSettings(run_dir=tmp_path, tokenizer=english / "bpe"))
    capsys.readouterr()
    shares = build_bins(BinsSettings(run_dir=tmp_path)).table("bins").unknown_share
    assert shares[0] > 0.8 and shares[1] < 0.01 and "unknown one" in capsys.readouterr().err


def test_a_folder_with_only_a_list_of_word_pieces(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "walk", "##ed"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    config = {"tokenizer_class": "BertTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (row,) = score_tokenizers(
        load_tokenizers([str(tmp_path)]), {"en": ["Walked home"]}
    ).itertuples()
    assert (row.fertility, row.unknown_share) == pytest.approx((3 / 2, 1 / 3))
