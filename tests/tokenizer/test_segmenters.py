import multiprocessing
import random
from itertools import product
from unicodedata import normalize

import morfessor
import pytest

from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer import morphs
from nawah_lib.tokenizer.dictionary import Words, spell
from nawah_lib.tokenizer.lexicon import find_boundaries, read_lexicon
from nawah_lib.tokenizer.segmenters import Segmenter, SegmentOptions

ENGLISH = list(product(["walk", "jump", "paint", "climb", "shout"], ["", "ing", "ed", "er", "s"]))
ARABIC = list(product(["كتاب", "مدرس", "طريق", "صديق", "منزل"], ["", "ها", "هم", "كم", "نا"]))
DICTIONARY = {spell(f" {stem}{end}"): 2 for stem, end in ENGLISH + ARABIC}


def segment(cache, dictionary=DICTIONARY, also=(), seed=0, workers=1, **options):
    return Segmenter(SegmentOptions(**options), cache, seed, workers).segment(dictionary, also)


@pytest.mark.parametrize(
    "data",
    [
        "walked\twalk ed\nبها\tب ها\n".encode(),
        "\ufeffwalked\twalk ed\r\n\r\n \r\nبها\tب ها".encode(),
        "walked\twalk  ed \t\t\nبها\tب ها\n\t\t\nwalked\twalk ed\n".encode(),
        "walked\twalk ed\r\nبها\tب ها\r\n".encode("utf-16"),
        '"walked"\t"walk ed"\n"بها"\t"ب ها"\n'.encode(),
        "walked\twalk\u00a0ed\n\u200fبها\t\u200fب ها\u200e\n".encode(),
    ],
)
def test_a_lexicon_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "a.tsv").write_bytes(data)
    assert read_lexicon([tmp_path / "a.tsv"]) == {"walked": ("walk", "ed"), "بها": ("ب", "ها")}


@pytest.mark.parametrize(
    "line", ["tried try ed", "tried\t", "tried\ttri ed\t010", "tried\ttry ed", "walked\twal ked"]
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "a.tsv").write_text(f"walked\twalk ed\n\n{line}\n")
    with pytest.raises(InputError, match="a.tsv, line 3: "):
        read_lexicon([tmp_path / "a.tsv"])


def test_the_encoding_that_an_error_advises_reaches_the_lexicon(tmp_path):
    (tmp_path / "a.tsv").write_bytes("بها\tب ها\n".encode("cp1256"))
    with pytest.raises(InputError, match="a.tsv.*encoding"):
        segment(tmp_path, segmentation=tmp_path / "a.tsv")
    lexicon = segment(tmp_path, segmentation=tmp_path / "a.tsv", encoding="cp1256")
    assert lexicon == {"بها": ("ب", "ها")}


def test_decomposed_letters_change_nothing_in_a_lexicon_or_in_the_corpus(tmp_path):
    (tmp_path / "a.tsv").write_text(normalize("NFD", "آثارها\tآثار ها\n"), encoding="utf-8")
    lexicon = read_lexicon([tmp_path / "a.tsv"])
    assert lexicon == {"آثارها": ("آثار", "ها")}
    for form in ("NFC", "NFD"):
        words = Words.pack({spell(normalize(form, "آثارها")): 1})
        starts = find_boundaries(words, lexicon).morph_starts
        assert starts.nonzero()[0].tolist() == [len(normalize(form, "آثار").encode())]


def test_coverage_drops_one_leading_space():
    words = Words.pack({"Ġab": 5, "ab": 2, "ĠĠab": 2, "Ø": 1})
    covered = find_boundaries(words, {"ab": ["ab"]}).report_coverage(words)
    assert covered == {"type_coverage": 0.5, "text_coverage": 0.7}


def test_morfessor_finds_stems_and_endings_in_both_scripts(tmp_path):
    lexicon = segment(tmp_path)
    assert lexicon == {
        stem + end: (stem, end) if end else (stem,) for stem, end in ENGLISH + ARABIC
    }


def test_morphs_keep_case_and_vowel_marks_and_skip_what_is_no_word(tmp_path):
    others = {spell(text): 1 for text in (" 123", "(walked", "\n", "\u064e", "x" * 100_000)}
    dictionary = {**DICTIONARY, **others, "Ø": 1, spell(" كِتَابُهُمْ"): 1, "WalkING": 1}
    lexicon = segment(tmp_path, dictionary)
    assert lexicon["كِتَابُهُمْ"] == ("كِتَابُ", "هُمْ")
    assert lexicon["WalkING"] == ("Walk", "ING")
    assert len(lexicon) == len(DICTIONARY) + 2


def test_our_search_agrees_with_morfessors():
    rng = random.Random(0)
    pieces = ["".join(rng.choices("abcde", k=rng.randint(1, 4))) for _ in range(40)]
    words = ["".join(rng.choices(pieces, k=3)) for _ in range(500)]
    model = morfessor.BaselineModel()
    model.load_data((1, word) for word in dict.fromkeys(words[:200]))
    costs = morphs.morph_costs(morphs._one_pass(model, 0))
    for word, ours in morphs.segment_words(
        words, {"LATIN": costs}, morphs.viterbi_boundaries
    ).items():
        theirs = model.viterbi_segment(word, addcount=0)[0]
        # Two segmentations may tie, so their costs are compared.
        cost = [sum(costs.get(morph, 1e4) for morph in one) for one in (ours, theirs)]
        assert cost[0] == pytest.approx(cost[1])


def test_annotations_stand_and_teach(tmp_path):
    (tmp_path / "a.tsv").write_text("walking\twal king\nwalked\twal ked\nwalks\twal ks\n")
    lexicon = segment(tmp_path, annotations=tmp_path / "a.tsv")
    assert lexicon["walking"] == ("wal", "king")
    assert lexicon["walker"][0] == "wal"


def test_the_supervised_segmenter_splits_new_stems_as_the_annotations_do(tmp_path):
    stems = map("".join, product("بدرس", "تجعف", "حقط"))
    taught = product(stems, ["", "ها", "هم", "كم", "نا"])
    (path := tmp_path / "a.tsv").write_text("".join(f"{a}{b}\t{a} {b}\n" for a, b in taught))
    for _ in ("learnt", "cached"):
        lexicon = segment(tmp_path, also=["قَلَمُهَا"], segmentation="supervised", annotations=path)
        for end in ("", "ها", "هم", "كم", "نا"):
            assert lexicon[f"منزل{end}"] == tuple(filter(None, ("منزل", end)))
        assert lexicon["قَلَمُهَا"] == ("قَلَمُ", "هَا")
        assert "walking" not in lexicon  # No word of its script is annotated.
    assert "walking" in segment(tmp_path, annotations=path)  # Morfessor's cache is another.


def test_the_supervised_segmenter_needs_words_that_are_segmented(tmp_path):
    with pytest.raises(InputError, match="annotations"):
        SegmentOptions(segmentation="Supervised")
    (tmp_path / "a.tsv").write_text("walk\twalk\njump\tjump\n")
    with pytest.raises(InputError, match="annotations"):
        segment(tmp_path, segmentation="supervised", annotations=tmp_path / "a.tsv")


def test_the_cache_serves_only_what_it_was_made_from(tmp_path, monkeypatch):
    first = segment(tmp_path, also=["shoutings"])
    assert first["shoutings"] == ("shout", "ing", "s")
    monkeypatch.setattr(morphs, "learn_morphs", lambda *_: 1 / 0)
    assert segment(tmp_path, dict(reversed(DICTIONARY.items())), ["shoutings"]) == first
    (tmp_path / "a.tsv").write_text("walking\twal king\n")
    for change in [
        *({"seed": 1}, {"morfessor_types": 9}, {"annotations": tmp_path / "a.tsv"}),
        {"dictionary": {**DICTIONARY, "a": 1}},
    ]:
        with pytest.raises(ZeroDivisionError):
            segment(tmp_path, **change)
    monkeypatch.setattr("inspect.getsource", lambda _: "edited")
    with pytest.raises(ZeroDivisionError):
        segment(tmp_path)


def test_an_edited_cache_is_made_again_and_set_aside(tmp_path):
    first = segment(tmp_path)
    (lexicon,) = tmp_path.glob("*/lexicon.tsv")
    lexicon.write_text("walked\twal ked\n")
    assert segment(tmp_path) == first
    (kept,) = tmp_path.glob("set-aside/*/lexicon.tsv")
    assert kept.read_text() == "walked\twal ked\n"


@pytest.mark.release
def test_workers_change_nothing_and_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(morphs, "_PARALLEL_FROM", 0)
    state = random.getstate()
    segment(tmp_path / "1")
    assert random.getstate() == state
    children = multiprocessing.active_children()
    segment(tmp_path / "2", workers=2)
    assert multiprocessing.active_children() == children  # Idle ones would hold up the exit.
    one, two = (path.read_text() for path in sorted(tmp_path.glob("*/*/model.json")))
    assert one == two


def test_segmentation_takes_a_file_or_a_list(tmp_path):
    file = str(tmp_path / "a.tsv")
    for given in (file, tmp_path / "a.tsv", [file]):
        assert SegmentOptions(segmentation=given).segmentation_files() == [file]
    with pytest.raises(InputError, match="annotations.*segmentation"):
        SegmentOptions(segmentation=file, annotations=file)
