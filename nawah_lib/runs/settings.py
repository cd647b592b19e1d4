"""Typed, frozen settings: the base of every stage's parameters."""

import ast
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from nawah_lib.runs.errors import InputError, Reason, nearest
from nawah_lib.runs.files import portable, resolve


def as_list(value: Any) -> Any:
    """Let a single value stand for a list of one, and nothing for an empty list."""
    if value is None or value == "":
        return []
    return value if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    return "" if value is None else os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[
    str,
    BeforeValidator(_as_text),
    AfterValidator(resolve),
    PlainSerializer(portable, when_used="json"),
]
"""A path, glob or fsspec address. It is absolute once validated; the empty string means unset."""

Locations = Annotated[list[Location], BeforeValidator(as_list)]
"""One `Location` or a list of them."""


class Settings(pydantic.BaseModel):
    """Values that check themselves. A wrong name, type or range raises `InputError`."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise InputError(type(self)._explain(error)) from None

    @classmethod
    def names(cls) -> list[str]:
        """Return the parameters' names as users write them."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def _explain(cls, error: pydantic.ValidationError) -> str:
        problems = error.errors()
        # A misspelt name is the likeliest cause of whatever else went wrong.
        problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
        name = str(problem["loc"][0]) if problem["loc"] else ""
        if problem["type"] == "extra_forbidden":
            return f"Unknown parameter {name!r}. {nearest(name, cls.names())}"
        if problem["type"] == "value_error":
            cause = str(problem["ctx"]["error"])
            return f"Parameter {name}: {cause}" if name else cause
        if problem["type"] == "missing":
            return f"Parameter {name} is missing. Give it a value."
        cause = problem["msg"].replace("Input should", "it must", 1)
        return f"Parameter {name} is {problem['input']!r}, but {cause}."

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_flags_as_numbers(cls, values: Any) -> Any:
        # pydantic would read `max_steps: true` as 1.
        for name, field in cls.model_fields.items():
            given = values.get(name) if isinstance(values, Mapping) else None
            if isinstance(given, bool) and field.annotation in (int, float):
                raise ValueError(f"Parameter {name} is {given}, but it must be a number.")
        return values

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some values changed."""
        return type(self)(**{**self.model_dump(by_alias=True), **changes})


class StageSettings(Settings):
    """The parameters that every notebook takes."""

    stage: ClassVar[str]
    """The notebook's name, which is also the name of its folder in `run_dir`."""
    operational: ClassVar[frozenset[str]] = frozenset()
    """Parameters that cannot change the result, so that changing them rebuilds nothing."""

    run_dir: Location = Field(
        "outputs/quick", min_length=1, description="Where every stage of this run writes"
    )
    profile: str = Field(
        "quick", description="The preset that missing upstream stages are built with"
    )
    seed: int = Field(1234, ge=0, lt=2**32, description="Decides all that is drawn at random")
    force: bool = Field(
        False, description="Make the result again from the start, also where that is costly"
    )

    @property
    def folder(self) -> Path:
        """Where this stage writes."""
        return Path(self.run_dir) / self.stage

    def needs(self) -> tuple[str, ...]:
        """Name the upstream stages whose outputs these settings read."""
        return ()

    def check(self) -> None:
        """Raise `InputError` for what would fail a long run. Upstream stages may not exist yet."""

    def is_costly(self, reason: Reason) -> bool:
        """Say whether rebuilding for this reason would replace a protected result with another."""
        return reason.kind != "output"

    def recorded(self) -> dict[str, Any]:
        """Return the values as JSON; passing them to the class gives these settings back."""
        return self.model_dump(mode="json", by_alias=True, exclude={"run_dir", "force"})

    def differences(self, recorded: Mapping[str, Any]) -> list[Reason]:
        """Describe each way in which these settings would give another result than `recorded`."""
        # A parameter newer than the record had its default then.
        defaults = (
            type(self).model_construct().model_dump(mode="json", by_alias=True, warnings=False)
        )
        return describe_changes({**defaults, **recorded}, self.identity())

    def identity(self) -> dict[str, Any]:
        """Return the recorded values that can change the result."""
        ignored = self.operational | {"profile"}
        return {name: value for name, value in self.recorded().items() if name not in ignored}

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Read the settings from a notebook's `globals()`, refusing an unknown parameter."""
        names = {*cls.names(), *_parameter_names(namespace.get("In", []))}
        return cls(**{name: namespace[name] for name in sorted(names) if name in namespace})


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Reason]:
    """Return a phrase for each key of `new` that had another value in `old`."""

    def ordered(value: Any) -> Any:
        # The order of a map matters: it numbers the languages.
        return list(value.items()) if isinstance(value, dict) else value

    return [
        Reason("setting", name, f"{name} was {old.get(name)!r} and is now {value!r}")
        for name, value in new.items()
        if ordered(old.get(name)) != ordered(value)
    ]


def _parameter_names(history: list[str]) -> set[str]:
    """Find the names set by the last run of the parameters cell, and by papermill's after it."""
    names: set[str] = set()
    for cell in reversed(history):
        if not cell.startswith("# Parameters"):
            continue
        try:
            statements = ast.parse(cell).body
        except SyntaxError:
            continue
        for node in statements:
            if isinstance(node, ast.AnnAssign):
                names.add(ast.unparse(node.target))
            elif isinstance(node, ast.Assign):
                names.update(ast.unparse(target) for target in node.targets)
        # papermill writes no annotations, so this was the notebook's own cell.
        if any(isinstance(node, ast.AnnAssign) for node in statements):
            break
    return names - {"PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH"}
