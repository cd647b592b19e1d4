"""Small templates that behave as the real ones do, against transformers' rendering of them."""

from datetime import datetime

import pytest
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from nawah_lib.onebit import load_tokenizer
from nawah_lib.onebit.template import Turn
from tests.onebit.oracles import CHATML, rewrite

ASKING = "{% if add_generation_prompt %}<|im_start|>assistant\n"
# Only the last answer shows its thought, which is respaced, and empty if there is none.
LAST_THOUGHT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if loop.last and m.role == 'assistant' %}"
    "<think>\n{{ parts[:-1] | join | replace('<think>', '') | trim }}\n</think>\n\n{% endif %}"
    "{{ parts[-1] | trim }}<|im_end|>\n{% endfor %}" + ASKING + "{% if not enable_thinking %}"
    "<think>\n\n</think>\n\n"
)
LIKE_QWEN3 = LAST_THOUGHT + "{% endif %}{% endif %}"
LIKE_QWEN35 = LAST_THOUGHT + "{% else %}<think>\n{% endif %}{% endif %}"
LIKE_R1 = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    ASKING, ASKING + "<think>\n{% if not enable_thinking %}</think>{% endif %}"
)
# The system's text joins the last turn, and only while that is the user's.
LIKE_NEMO = (
    "{% for m in messages[1:] if messages[0].role == 'system' %}{% if m.role == 'user' %}"
    "<|im_start|>{{ messages[0].content * loop.last }}{{ m.content }}<s>"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% else %}{% for m in messages %}"
    "{{ '<|im_start|>' + m.content + '<s>' if m.role == 'user' else m.content + '<|im_end|>' }}"
    "{% endfor %}{% endfor %}"
)
ANSWERS = ["4", "<think>Two and two.</think>4", "<think>\n2 and 2.\n</think>\n\n4"]


@pytest.fixture
def with_template(converted, tmp_path):
    def load(template):
        header = {"tokenizer.chat_template": template}
        return load_tokenizer(rewrite(converted("qwen2", "Q8_0"), tmp_path / "m.gguf", header))

    return load


def texts(words, turns):
    """Return each sequence's text, and the trained part of it."""
    return [
        [words.decode(part, special=True) for part in (ids, ids[mask.index(True) :])]
        for ids, mask in words.encode_chat(turns)
    ]


@pytest.mark.parametrize("template", [LIKE_QWEN3, LIKE_QWEN35], ids=["qwen3", "qwen35"])
def test_an_answer_is_trained_as_the_template_writes_it(template, with_template, originals):
    words, tokenizer = with_template(template), AutoTokenizer.from_pretrained(originals("qwen2"))
    for answer in [*ANSWERS, "<think>\n\n</think>\n\n4"]:
        turns = [Turn("user", "Double 4."), Turn("assistant", answer)] * 2
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        for (whole, trained), count in zip(texts(words, turns), (2, 4), strict=True):
            options = {"chat_template": template, "tokenize": False}
            assert whole + "\n" == tokenizer.apply_chat_template(messages[:count], **options)
            assert "Double" not in trained and trained.endswith("4<|im_end|>")
            assert (" and " in trained) == ("</think>" in trained) == (" and " in answer)


@pytest.mark.parametrize("end", ["<|im_end|>", "[not a token]"])
def test_a_template_that_drops_every_thought_still_trains_one(end, with_template):
    words = with_template(LIKE_R1.replace("<|im_end|>", end))
    end = end if end == "<|im_end|>" else "<|endoftext|>"
    found = [texts(words, [Turn("user", "?"), Turn("assistant", one)])[0] for one in ANSWERS]
    assert [whole.partition("assistant\n")[2] for whole, _ in found] == [
        f"<think>\n</think>4{end}",
        f"<think>\nTwo and two.</think>4{end}",
        f"<think>\n2 and 2.\n</think>\n\n4{end}",
    ]


def test_a_system_turn_that_only_a_prompt_shows_is_trained_with(with_template):
    turns = [Turn("system", "Be brief. "), *[Turn("user", "Two?"), Turn("assistant", "2")] * 2]
    last = "<|im_start|>Be brief. Two?<s>2<|im_end|>"
    expected = [[last, "2<|im_end|>"], [f"<|im_start|>Two?<s>2<|im_end|>{last}", "2<|im_end|>"]]
    assert texts(with_template(LIKE_NEMO), turns) == expected


def test_training_has_the_same_ids_on_any_day_and_a_prompt_has_the_date(with_template, monkeypatch):
    words, seen = with_template('{{ strftime_now("%d %b %Y") }}' + CHATML), []
    for year in (2030, 2031):
        clock = type("Clock", (), {"now": lambda year=year: datetime(year, 1, 1)})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        seen.append(texts(words, [Turn("user", "?"), Turn("assistant", "2")]))
        assert str(year) in words.decode(words.encode_prompt("?"))
    assert seen[0] == seen[1]


def test_encoding_a_chat_stops_at_the_limit(with_template):
    turns = [Turn("user", "?"), Turn("assistant", "2")] * 1000
    ((ids, _),) = with_template(CHATML).encode_chat(turns, limit=100)
    assert 100 < len(ids) < 150
