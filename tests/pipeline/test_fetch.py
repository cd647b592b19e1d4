"""The public route to the published studies' data, against a local server."""

import csv
import io

import pytest

from nawah_lib.corpus.read import documents
from nawah_lib.evaluate.tasks import load_tasks
from nawah_lib.runs.errors import InputError
from publish import fetch
from tests.corpus.files import serve
from tests.corpus.test_remote import hub, hub_files, parquet  # noqa: F401

INTENTS = {"card arrival": "وصول البطاقة", "reverted card payment?": "إرجاع الدفع؟"}


def table(*rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


@pytest.fixture
def github(hub):  # noqa: F811
    """Serve the three sources in their own layouts. Yields GitHub's address and its files."""
    wikipedia = {
        f"20231101.{language}/train-00000-of-00001.parquet": parquet(
            [f"{language} article {n}\nends" for n in range(100)]
        )
        for language in ("ar", "en")
    }
    topics = {
        f"data/{code}/{split}.tsv": table(
            ["index_id", "category", "text"],
            *([f"{split}{n}", "ab"[n % 2], f'"{code}" {split} {n}'] for n in range(8)),
            delimiter="\t",
        )
        for code in ("arb_Arab", "eng_Latn")
        for split in ("train", "dev", "test")
    }
    hub[0].update(hub_files("wikimedia/wikipedia", wikipedia) | hub_files("Davlan/sib200", topics))
    english, arabic = f"/{fetch.BANKING77}", f"/{fetch.ARBANKING77}"
    files = {f"{arabic}/Banking77_intents.csv": table(["label_en", "label_ar"], *INTENTS.items())}
    for split in ("train", "test"):
        rows = ([f"\n{split}, {n} {x}", x.replace(" ", "_")] for n in range(20) for x in INTENTS)
        files[f"{english}/{split}.csv"] = table(["text", "category"], *rows)
    for name in fetch.ARABIC_FILES.values():
        rows = ([x, f"{name} {n} {x}"] for n in range(5) for x in INTENTS.values())
        files[f"{arabic}/Banking77_Arabized_{name}.csv"] = table(["label", "text"], *rows)
    with serve(files) as (address, _):
        yield address, files


def test_the_fetched_files_are_read_as_they_are(github, tmp_path):
    fetch.fetch(data := tmp_path / "data", 200, github[0])
    train, valid = (list(documents(f"{data}/corpus/ar-{name}*")) for name in ("train", "valid"))
    assert valid == ["ar article 0\nends", "ar article 40\nends"]
    assert len(train) == 48 and not {*train} & {*valid}
    tests = {"saudi": [str(data / "intents/dialects/banking77-saudi-test.tsv")]}
    (router,) = load_tasks([*map(str, data.glob("intents/*.tsv"))], tests=tests, joint=True, seed=0)
    assert router.labels == ["card_arrival", "reverted_card_payment?"]
    english = router.languages["en"]
    assert [len(part) for part in (english.train, english.dev, english.test)] == [36, 4, 40]
    (topics,) = load_tasks([*map(str, data.glob("tasks/*.tsv"))], seed=0)
    assert '"arb_Arab" dev 1' in topics.languages["ar"].texts
    with pytest.raises(InputError, match="is there already"):
        fetch.fetch(data, 200, github[0])


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot be fetched"), (b"label,text\nnew,a\n", "'new' is no")]
)
def test_a_source_that_changed_is_named_and_leaves_no_folder(github, tmp_path, content, message):
    address, files = github
    files[next(path for path in files if "Saudi" in path)] = content
    with pytest.raises(InputError, match=f"Saudi_test.csv: .*{message}"):
        fetch.fetch(tmp_path / "data", 200, address)
    assert not (tmp_path / "data").exists()
