"""A sweep's arms: check them, say how they differ, and give them a recipe that all can take."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from nawah_lib.pipeline.project import blaming
from nawah_lib.runs.code import refuse_redefined
from nawah_lib.runs.display import listed
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.identity import describe_changes
from nawah_lib.runs.privacy import public
from nawah_lib.runs.settings import StageSettings
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.corpus import CORPUS_PARAMETERS
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.tokenizer.settings import TokenizerSettings

if TYPE_CHECKING:
    from nawah_lib.pretrain.method import Method

_OF_MODEL = set(PretrainSettings.names())
_OF_TEXT = {*CORPUS_PARAMETERS, *BinsSettings.names(), "holdout_words"} - _OF_MODEL
OF_TOKENIZER = set(TokenizerSettings.names()) - _OF_TEXT - _OF_MODEL
"""The parameters of 01 that an arm may change."""
_SHARED = {
    "the held-out text": (
        *("seq_len", "share", "sampling", "holdout_chunks", "holdout_seed"),
        *("bins", "bin_tokens", "tokenizer_dir"),
    ),
    "how the models are scored": ("tasks", "task_options"),
    "the whole sweep": ("run_dir", "profile", "seed", "force", "bench"),
}
_SAMPLED = "sampled_softmax_fraction"
# The parts of a recipe that some runs cannot take, each with the value that turns it off
_PARTS = {
    "neighbour_heads": False,
    "unigram_bias": False,
    "muon_learning_rate": None,
    _SAMPLED: 0.0,
}

Arms = Mapping[str, Mapping[str, Any]]
"""Each arm's name -> its changes to the settings of 04 or 01, and perhaps its `method`."""


@dataclass(frozen=True)
class Arm:
    """One way to pretrain."""

    name: str
    settings: PretrainSettings
    method: "Method | None" = None
    tokenizer: Mapping[str, Any] = field(default_factory=dict)  # Its changes to 01's settings
    chosen: frozenset[str] = frozenset()  # The recipe's fields that it sets for itself

    @property
    def functions(self) -> dict[str, Any]:
        """Its own functions, by their field of `Method`."""
        return self.method.own if self.method else {}

    @property
    def stem(self) -> str:
        """The arm's name as a part of a folder's."""
        return folder_stem(self.name)

    def with_settings(self, **changes: Any) -> "Arm":
        """Return the arm with some of 04's settings changed."""
        with naming(self.name):
            return replace(self, settings=self.settings.replace(**changes))


def folder_stem(name: str) -> str:
    """Return any name as a part of a folder's."""
    words = re.sub(r"[^\w=.]+", "-", public(name))
    return words.encode()[:40].decode(errors="ignore").strip("-.") or "arm"


def naming(arm: str) -> AbstractContextManager[None]:
    """Say of a mistake which arm it is in."""
    return blaming(f"Arm {arm!r}")


def checked_arms(base: PretrainSettings, arms: Arms, is_here: bool) -> list[Arm]:
    """Return the arms, if they can be compared. `is_here` says that no notebook trains them."""
    example = 'as in {"baseline": {}, "deeper": {"num_layers": 12}}'
    if not isinstance(arms, Mapping) or len(arms) < 2:
        raise InputError(f"A sweep needs two arms or more, {example}.")
    if base.bench:
        raise InputError("Parameter bench is set, but a sweep has to train. Leave it out.")
    checked = []
    for name, changes in arms.items():
        with naming(name):
            if not (isinstance(name, str) and name.strip() and isinstance(changes, Mapping)):
                raise InputError(f"give each arm a name and a map of changes, {example}.")
            checked.append(_checked_arm(base, name, dict(changes), is_here))
    if base.is_scored:
        return checked
    if not (base.holdout_chunks or any(arm.tokenizer for arm in checked)):
        raise InputError("Nothing could judge the arms. Raise holdout_chunks, or name tasks.")
    masked = all(arm.settings.chosen_recipe.masked_weight for arm in checked)
    if not masked or len({arm.settings.init_from for arm in checked}) > 1:
        raise InputError(
            "Held-out loss cannot judge arms that start from different models, or that train no "
            "masked head. Name tasks."
        )
    return checked


def _checked_arm(base: PretrainSettings, name: str, changes: dict[str, Any], is_here: bool) -> Arm:
    method = changes.pop("method", None)
    if method is not None and not hasattr(method, "own"):
        raise InputError(f"method is {method!r:.60}. Give a Method, such as Method(mask=my_mask).")
    foreign = [one for one in changes if one not in base.user_parameters]
    tokenizer = {one: changes.pop(one) for one in foreign if one in OF_TOKENIZER}
    options = changes.get("recipe_options")
    for merged in ("recipe_options", "user_parameters"):
        if isinstance(changes.get(merged), Mapping):
            changes[merged] = {**getattr(base, merged), **changes[merged]}
    for one in _OF_TEXT.intersection(foreign):
        raise _unshared(one, "the text")
    if "max_steps" in changes:  # The sweep's max_minutes would override it.
        changes.setdefault("max_minutes", 0.0)
    settings = base.replace(**changes)
    for what, names in _SHARED.items():
        for one in names:
            if repr(getattr(settings, one)) != repr(getattr(base, one)):  # A map's order counts.
                raise _unshared(one, what)
    arm = Arm(name, settings, method, tokenizer, frozenset(options or ()))
    changed = describe_changes(base.user_parameters, settings.user_parameters)
    if changed and is_here and "model" not in arm.functions:
        raise InputError(
            f"{changed[0].name} would have no effect, since only Method's model is given the "
            f"settings. Pass it as in partial(my_loss, {changed[0].name}=...), or use "
            "`nawah sweep`, which sets it in the notebook."
        )
    refuse_redefined(arm.functions)
    settings.check()
    return arm


def _unshared(name: str, what: str) -> InputError:
    remedy = "Set it for the whole sweep, and run one sweep for each value."
    if name in ("bins", "tokenizer_dir"):
        remedy = "To try a tokenizer that you have, give the arm `tokenizer`, its folder."
    return InputError(f"{name} decides {what}, and must be the same in all arms. {remedy}")


def changed_settings(
    arms: Sequence[Arm], first: StageSettings, used: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Return each setting that the arms differ in, with each arm's value. `first` may be 01's.

    `used` has each finished arm's recipe as it trained, in which `init_from` lowers an unset rate.
    """
    fields = [name for arm in arms for name in arm.settings.recipe_options]
    fields += ["learning_rate" for arm in arms if arm.settings.learning_rate]
    usual = {name: getattr(first, name, None) for arm in arms for name in arm.tokenizer}
    table: dict[str, dict[str, Any]] = {}
    for arm in arms:
        values = {**usual, **arm.tokenizer, **arm.settings.parameters(), "recipe_options": None}
        recipe = {**vars(arm.settings.chosen_recipe), **used.get(arm.name, {})}
        values |= {name: recipe[name] for name in fields}
        names = {part: getattr(one, "func", one) for part, one in arm.functions.items()}
        own = [f"{part} {getattr(one, '__name__', 'of your own')}" for part, one in names.items()]
        for name, value in {**values, "method": ", ".join(own) or "default"}.items():
            if isinstance(value, list | tuple | dict):
                value = json.dumps(public(value), ensure_ascii=False, default=str)
            table.setdefault(name, {})[arm.name] = public(value)
    return {name: row for name, row in table.items() if len(set(map(repr, row.values()))) > 1}


def what_it_takes(arm: Arm) -> dict[str, Any]:
    """Build an arm's job, and return what its runs' metrics will say of the recipe."""
    from nawah_lib.stages.pretrain.job import make_job
    from nawah_lib.training.dry_step import isolated

    light = {"device": "cpu", "nproc": 1, "micro_batch": 0, "grad_accum": 0, "compile": False}
    with naming(arm.name), isolated():
        settings = arm.settings.replace(**light, ngram_memory=False)
        job = make_job(settings, load_data(settings), 1, method=arm.method)
    return {"left_out": job.left_out, "sampled_softmax": job.can_sample}


def level(arms: Sequence[Arm], taken: Mapping[str, Any]) -> tuple[list[Arm], list[str]]:
    """Turn off, in all arms, each part of the recipe that one cannot take, and say so.

    `taken` has what `what_it_takes` gives for each arm. An arm that sets a part itself keeps it,
    since that is what it tries. Trained weights lose nothing by taking no initialisation.
    """
    arms, notes = list(arms), []
    for part, off in _PARTS.items():
        asking = [
            arm
            for arm in arms
            if arm.name in taken and getattr(arm.settings.chosen_recipe, part)
            if part == _SAMPLED or not arm.settings.init_from
        ]
        lacking = [arm.name for arm in asking if _lacks(taken[arm.name], part)]
        having = [arm.name for arm in asking if arm.name not in lacking and part not in arm.chosen]
        if lacking and having:
            notes.append(
                f"{listed(lacking)} cannot take the recipe's {part}, so it is off in "
                f"{listed(having)} too."
            )
            arms = [_without(arm, part, off) if arm.name in having else arm for arm in arms]
    return arms, notes


def _lacks(taken: Mapping[str, Any], part: str) -> bool:
    too_many_labels = part == _SAMPLED and not taken.get("sampled_softmax")
    return too_many_labels or part in taken.get("left_out", ())


def _without(arm: Arm, part: str, off: Any) -> Arm:
    return arm.with_settings(recipe_options=arm.settings.recipe_options | {part: off})
