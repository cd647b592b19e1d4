"""Learn to segment words into morphs, with Morfessor or from annotated words alone.

Both see characters, in lower case and without Arabic or Hebrew vowel marks. Boundaries go back
onto the word as it is written, and never separate a letter from its marks.
"""

import math
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import cache
from itertools import accumulate, pairwise, repeat

import morfessor
from joblib.externals.loky import ProcessPoolExecutor

from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.lexicon import Lexicon

EPOCHS = 3
LONGEST_WORD = 64  # Morfessor's time grows with the square of it, and longer runs are not words.
_CONTEXT = 5  # Characters on each side of a place that tell whether it is a boundary
_PARALLEL_FROM = 5_000  # Fewer words are learnt sooner than processes start.
# Hebrew points; Arabic tatweel, vowel marks and dagger alef.
_OPTIONAL = dict.fromkeys([*range(0x5B0, 0x5BE), 0x640, *range(0x64B, 0x653), 0x670])

Costs = dict[str, dict[str, float]]
"""Script -> a morph's negative log-probability, or a context's log-odds against a boundary."""
Search = Callable[[str, Mapping[str, float]], list[int]]
"""Finds the boundaries of a folded word, given the costs of its script."""


def fold(word: str) -> str:
    """Return the form that a segmenter sees, or the empty string for what is not a word."""
    if len(word) > LONGEST_WORD:
        return ""
    bare = word.translate(_OPTIONAL)
    if not bare.isalpha() and not all(unicodedata.category(c)[0] in "LM" for c in bare):
        return ""
    # A few capitals become two characters, which would shift the boundaries.
    return lower if len(lower := bare.lower()) == len(bare) else bare


@cache
def _script(letter: str) -> str:
    return unicodedata.name(letter, "OTHER").split()[0]


def _by_script(annotations: Lexicon) -> dict[str, dict[str, list[list[str]]]]:
    """Return script -> folded word -> each way in which it is segmented."""
    annotated: defaultdict[str, dict[str, list[list[str]]]] = defaultdict(dict)
    for word, morphs in sorted(annotations.items()):
        parts = [part for morph in morphs if (part := fold(morph))]
        if (form := fold(word)) and "".join(parts) == form:
            annotated[_script(form[0])].setdefault(form, []).append(parts)
    return dict(annotated)


def learn_morphs(
    counts: Iterable[tuple[str, int]], annotations: Lexicon, types: int, seed: int, workers: int
) -> Costs:
    """Train on the `types` most frequent words of each script. `workers` changes only the time."""
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for word, count in counts:
        if form := fold(word):
            found[_script(form[0])][form] += count

    models, annotated = {}, _by_script(annotations)
    for script in sorted(found, key=lambda script: (-len(found[script]), script)):
        frequent = sorted(sorted(found[script]), key=found[script].__getitem__, reverse=True)
        model = models[script] = morfessor.BaselineModel()
        # Each type counts once: with their real counts, frequent words would never be split.
        model.load_data((1, form) for form in frequent[:types])
        if script in annotated:
            model.set_annotations(annotated[script])

    total = sum(len(model.get_compounds()) for model in models.values())
    say(f"Morfessor is learning from {total:,} words, in {EPOCHS} passes.")
    jobs = min(workers, len(models)) if total >= _PARALLEL_FROM else 1
    # Unlike multiprocessing's, loky's processes do not run the user's script again.
    with (
        ProcessPoolExecutor(jobs) if jobs > 1 else nullcontext() as pool,
        Progress("Morfessor", EPOCHS, "passes") as progress,
    ):
        for epoch in range(EPOCHS):
            trained = (pool.map if pool else map)(_one_pass, models.values(), repeat(seed + epoch))
            models = dict(zip(models, trained, strict=True))
            progress.advance()
    return {script: morph_costs(model) for script, model in models.items()}


def _one_pass(model: morfessor.BaselineModel, seed: int) -> morfessor.BaselineModel:
    # Morfessor shuffles with the global generator, and draws dots unless a global says not to.
    state, dots = random.getstate(), morfessor.utils.show_progress_bar
    random.seed(seed)
    morfessor.utils.show_progress_bar = False
    try:
        model.train_batch(max_epochs=1)
    finally:
        random.setstate(state)
        morfessor.utils.show_progress_bar = dots
    return model


def morph_costs(model: morfessor.BaselineModel) -> dict[str, float]:
    """Return all that `segment_words` needs of a model that counted each word once."""
    whole = math.log(model.tokens + len(model.get_compounds()))
    return {morph: whole - math.log(count) for morph, count in model.get_constructions()}


def viterbi_boundaries(form: str, costs: Mapping[str, float]) -> list[int]:
    """Morfessor's unsmoothed Viterbi search, from the costs alone so that they can be cached."""
    best, came_from = [0.0], [0]
    for end in range(1, len(form) + 1):
        # A letter that is no morph stands alone, but only if nothing else will do.
        least, origin = best[-1] + 1e4, end - 1
        for start in range(end):
            cost = costs.get(form[start:end])
            if cost is not None and best[start] + cost < least:
                least, origin = best[start] + cost, start
        best.append(least)
        came_from.append(origin)
    boundaries, end = [], len(form)
    while end := came_from[end]:
        boundaries.append(end)
    return boundaries[::-1]


def _contexts(form: str, place: int) -> list[str]:
    """Name what stands before and after a place in a word. The first name holds everywhere."""
    before, after = f"<{form[:place]}", f"{form[place:]}>"
    sizes = range(1, _CONTEXT + 1)
    names = ["", *(f"{before[-n:]}|" for n in sizes), *(f"|{after[:n]}" for n in sizes)]
    names += [f"{before[-left:]}|{after[:right]}" for left in (1, 2) for right in (1, 2)]
    return list(dict.fromkeys([*names, f"{before[-2:]}|{min(len(after), 7)}"]))


def learn_boundaries(annotations: Lexicon) -> Costs:
    """Fit, for each script, a logistic regression that tells a boundary by the letters around it.

    The contexts are those of Ruokolainen et al. (2013), without their chain between places.
    """
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import LogisticRegression

    costs = {}
    for script, words in _by_script(annotations).items():
        places, is_boundary = [], []
        for form, ways in words.items():
            boundaries = {at for parts in ways for at in accumulate(map(len, parts))}
            places += [_contexts(form, place) for place in range(1, len(form))]
            is_boundary += [place in boundaries for place in range(1, len(form))]
        if len(set(is_boundary)) == 2:
            names = CountVectorizer(analyzer=list)
            model = LogisticRegression(C=3, fit_intercept=False, solver="liblinear")
            weights = model.fit(names.fit_transform(places), is_boundary).coef_[0].round(4)
            contexts = names.get_feature_names_out()
            costs[script] = dict(zip(contexts, (-weights).tolist(), strict=True))
    if not costs:
        raise InputError(
            "Parameter annotations: its words show nothing about boundaries. Give some words of "
            "several morphs, as in 'walked<TAB>walk ed'."
        )
    return costs


def classified_boundaries(form: str, costs: Mapping[str, float]) -> list[int]:
    """The `Search` for what `learn_boundaries` returns."""
    places = range(1, len(form))
    return [at for at in places if sum(costs.get(name, 0) for name in _contexts(form, at)) < 0]


def segment_words(words: Iterable[str], costs: Costs, search: Search) -> dict[str, tuple[str, ...]]:
    """Return the likeliest morphs of each word in a script that was learnt; leave out the rest."""
    lexicon = {}
    for word in words:
        if not (form := fold(word)) or (known := costs.get(_script(form[0]))) is None:
            continue
        boundaries = search(form, known)
        if len(form) < len(word) or not word.isalpha():
            kept = [at for at, letter in enumerate(word) if ord(letter) not in _OPTIONAL]
            boundaries = [kept[at] for at in boundaries if word[kept[at]].isalpha()]
        lexicon[word] = tuple(word[a:b] for a, b in pairwise([0, *boundaries, len(word)]))
    return lexicon
