"""Fit the router's default weights and thresholds on dev data, for the shipped encoder.

It writes nawah_lib/evaluate/router.json. Run it whenever that encoder or the scoring changes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import QuantileRegressor

from nawah_lib.evaluate import Predictor, load_predictor
from nawah_lib.evaluate.calibration import ACCEPTED
from nawah_lib.evaluate.router import DEFAULTS, FEATURES, Defaults, Scorer, fit_weights
from nawah_lib.evaluate.routes import route_name
from nawah_lib.evaluate.similarity import encode
from nawah_lib.evaluate.windows import Array
from nawah_lib.runs.files import pretrained, write_json
from nawah_lib.runs.fingerprint import fingerprint_file

# Each task's share of the episodes. The encoder has seen MASSIVE's training texts, which favours
# its vectors there, and has seen no banking query.
TASKS = {"intents/banking77": 0.6, "intents/massive": 0.3, "tasks/sib200": 0.1}
LANGUAGES = ("ar", "en")
EPISODES, QUERIES = 400, 40


def read_dev(data: Path, task: str, encoder: Predictor) -> pd.DataFrame:
    """Return a task's dev rows in both languages, encoded. Translations share an `id`."""
    parts = []
    for language in LANGUAGES:
        rows = pd.read_csv(data / f"{task}-{language}-dev.tsv", sep="\t", keep_default_na=False)
        rows = rows.rename(columns={"category": "label", "index_id": "id"}).drop_duplicates("text")
        parts.append(rows.assign(language=language, id=rows.get("id", rows.text)))
    rows = pd.concat(parts, ignore_index=True)
    return rows.assign(encoded=encode(encoder, list(rows.text), {}))


def episodes(rows: pd.DataFrame, count: int, encoder: Predictor) -> Iterator[tuple[Array, Array]]:
    """Yield the features and right routes of some queries, for each of many small routers.

    Their routes have a name and up to five examples. In some routers all routes have as many, and
    in the same languages; in the others each route has its own.
    """
    random, labels = np.random.default_rng(0), np.unique(rows.label)
    names = dict(zip(labels, encode(encoder, [*map(route_name, labels)], {}), strict=True))
    of_label = {label: rows[rows.label == label] for label in labels}
    for _ in range(count):
        chosen = list(random.permutation(labels)[: random.choice([3, 5, 10, 20, 50])])
        shots, written = (random.integers(n, size=random.choice([1, len(chosen)])) for n in (6, 3))
        examples, routes, used = [], [], set()
        for number, label in enumerate(chosen):
            own, language = of_label[label], written[number % len(written)]
            own = own[own.language == LANGUAGES[language]] if language < len(LANGUAGES) else own
            own = own.iloc[random.permutation(len(own))[: shots[number % len(shots)]]]
            examples += [names[label], *own.encoded]
            routes += [number] * (1 + len(own))
            used |= set(own.id)
        rest = rows[rows.label.isin(chosen) & ~rows.id.isin(used)]
        queries = rest.sample(frac=1, random_state=random).groupby("language").head(QUERIES // 2)
        if len(queries):
            features = Scorer(examples, np.array(routes)).features(list(queries.encoded))
            yield features, np.array([chosen.index(label) for label in queries.label])


def fit(cases: list[tuple[Array, Array]]) -> Defaults:
    """Fit the weights by likelihood, and the floors by quantile regression."""
    weights = fit_weights(cases, np.zeros(len(FEATURES)), deviation=100)
    nearest = [Defaults(weights, np.zeros(3)).nearest(features) for features, _ in cases]
    logits, rows, terms = map(np.concatenate, zip(*nearest, strict=True))
    line = QuantileRegressor(
        quantile=1 - ACCEPTED, alpha=0, fit_intercept=False, solver="highs-ipm"
    )
    floors = [line.fit(terms[own], logits[own]).coef_ for own in (rows == 0, rows == 1)]
    return Defaults(weights, np.array(floors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds intents/ and tasks/")
    args, encoder = parser.parse_args(), load_predictor("pretrained")
    cases = []
    for task, share in TASKS.items():
        cases += episodes(read_dev(args.data, task, encoder), round(share * EPISODES), encoder)
    weights, floors = (values.round(3).tolist() for values in fit(cases))
    record = {
        "weights": dict(zip(FEATURES, weights, strict=True)),
        "floors": floors,
        "encoder": fingerprint_file(pretrained() / "model.safetensors"),
        "queries": sum(len(right) for _, right in cases),
    }
    write_json(DEFAULTS, record)
    print(f"Wrote {DEFAULTS}: {record}")


if __name__ == "__main__":
    main()
