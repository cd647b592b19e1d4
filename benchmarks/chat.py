"""Teach SmolLM2 at Q4_K_M to answer a bank's customers with their intent, as JSON.

    python -m benchmarks.chat --data FOLDER [--models FOLDER] [--split dev]

It needs llama.cpp's programs on PATH, and downloads SmolLM2. Tune with `--split dev`, which
writes no result.
"""

import argparse
import json
import socket
import subprocess
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.harness import Row, report
from benchmarks.onebit import command, smollm2
from nawah_lib.onebit import Chat
from nawah_lib.runs.machine import cores
from nawah_lib.runs.manifest import read_manifest

INTENTS, CHATS_EACH, QUERIES_EACH, NEW_TOKENS = 10, 40, 20, 24
SYSTEM = "Give the intent as JSON."
TRAINING = {"steps": 150, "micro-batch": 8, "learning-rate": 1e-3}


def answer(label: str) -> str:
    return json.dumps({"intent": label})


def read_task(data: Path, split: str) -> tuple[list[str], pd.DataFrame, pd.DataFrame]:
    def table(name: str) -> pd.DataFrame:
        return pd.read_csv(data / f"intents/banking77-en-{name}.tsv", sep="\t", quoting=3)

    train, test = table("train"), table(split)
    sizes = train.label.value_counts().sort_index()
    labels = sorted(sizes[sizes >= CHATS_EACH].sample(INTENTS, random_state=0).index)
    train = train[train.label.isin(labels)].groupby("label").sample(CHATS_EACH, random_state=0)
    test = test[test.label.isin(labels) & ~test.text.isin(train.text)].sample(
        frac=1, random_state=0
    )
    return labels, train, test.groupby("label").head(QUERIES_EACH)


def finetune(model: Path, train: pd.DataFrame, folder: Path) -> tuple[Path, float]:
    with (data := folder / "chats.jsonl").open("w") as file:
        for label, text in zip(train.label, train.text, strict=True):
            turns = {"system": SYSTEM, "user": text, "assistant": answer(label)}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    flags = [part for name, value in TRAINING.items() for part in (f"--{name}", value)]
    command("finetune", model, data, "--run-dir", folder, "--holdout-tokens", 0, *flags)
    result = read_manifest(folder / "finetune")
    assert result
    return result.folder / "adapter.gguf", result.metrics["training_seconds"]


def our_replies(
    model: Path, adapter: Path | None, system: str, queries: Iterable[str]
) -> list[str]:
    chat, replies = Chat(model, adapter, system=system, new_tokens=NEW_TOKENS), []
    for query in queries:
        chat.restart()
        replies.append(chat.reply(query))
    return replies


def llama_replies(
    model: Path, adapter: Path | None, system: str, queries: Iterable[str]
) -> list[str]:
    """Ask a llama-server of our own, which applies the file's template itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["-m", model, "--port", port, "-c", 1024, "-t", cores(), "--log-disable"]
    options += ["--lora", adapter] if adapter else []
    with subprocess.Popen(["llama-server", *map(str, options)]) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    if "error" not in post(port, system, "Are you loaded?"):
                        break
                time.sleep(0.5)
            return [post(port, system, q)["choices"][0]["message"]["content"] for q in queries]
        finally:
            server.terminate()


def post(port: int, system: str, query: str) -> Any:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": query}]
    request = {"messages": messages, "temperature": 0, "max_tokens": NEW_TOKENS}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        return json.load(connection.getresponse())


def tfidf_replies(train: pd.DataFrame, queries: Iterable[str]) -> Iterable[str]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline, make_union

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    pipeline = make_pipeline(make_union(words, letters), LogisticRegressionCV(max_iter=1000))
    return map(answer, pipeline.fit(train.text, train.label).predict(queries))


def measure(data: Path, models: Path, split: str) -> list[Row]:
    labels, train, test = read_task(data, split)
    model = smollm2(models, "Q4_K_M")

    def score(replies: Iterable[str]) -> float:
        return 100 * (test.label.map(answer) == [reply.strip() for reply in replies]).mean()

    # Before training, a model can know the form and the labels only from its prompt.
    told = (
        f"{SYSTEM} Reply only with {answer('LABEL')}, where LABEL is one of: {', '.join(labels)}."
    )
    (folder := models / "intents").mkdir(exist_ok=True)
    adapter, seconds = finetune(model, train, folder)
    after, before = (
        [score(ask(model, pairs, system, test.text)) for ask in (our_replies, llama_replies)]
        for pairs, system in ((adapter, SYSTEM), (None, told))
    )
    method = (
        f"{INTENTS} intents of BANKING77 drawn by a seed, {len(train)} chats, one run of "
        f"{TRAINING['steps']} steps of {TRAINING['micro-batch']} at rate "
        f"{TRAINING['learning-rate']:g} ({seconds / 60:.0f} min); greedy replies to "
        f"{len(test)} of their {split} queries. Before training, the prompt gives the form "
        "and the labels."
    )
    name = "SmolLM2-135M at Q4_K_M: exact match of an intent as JSON in `nawah chat`, "
    baseline = score(tfidf_replies(train, test.text))
    return [
        Row(f"{name}before LoRA", "%", before[0], "the same in llama.cpp", before[1], method),
        Row(f"{name}after LoRA", "%", after[0], "the same in llama.cpp", after[1], method),
        Row(f"{name}after LoRA", "%", after[0], "TF-IDF on the same chats", baseline, method),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, default=Path("outputs/benchmark-models"))
    parser.add_argument("--split", choices=("test", "dev"), default="test")
    args = parser.parse_args()
    rows = measure(args.data, args.models, args.split)
    if args.split == "test":
        report("chat", rows)
    else:
        print(*rows, sep="\n")
