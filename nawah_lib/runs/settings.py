"""Typed, frozen settings: the base of every stage's parameters."""

import difflib
import json
import os
import re
from collections.abc import Container, Iterable, Mapping, MutableMapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from nawah_lib.runs.errors import InputError, Reason, nearest
from nawah_lib.runs.files import model_location, model_name, portable, resolve
from nawah_lib.runs.identity import RESOLVED, describe_changes, differences
from nawah_lib.runs.parameters import declared_parameters, parse_value
from nawah_lib.runs.privacy import without_secrets

_USERS = "user_parameters"
_NEAR, _NEAR_ABSENT = (
    0.85,
    0.75,
)  # How alike two names are before one looks like a slip for the other

Pattern = str | os.PathLike[str]
Inputs = Mapping[str, Pattern | Sequence[Pattern]]
"""What a stage reads: a name for people -> paths, folders, globs or addresses."""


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


def folder_or_name(value: Any) -> Any:
    """Return where a model is: a folder, by `resolve`, or else its name on the Hub."""
    if not isinstance(text := _as_text(value), str):
        return value
    is_name = isinstance(value, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value)
    return model_location(text) if is_name and not Path(resolve(text)).exists() else resolve(text)


FolderOrName = Annotated[
    str, BeforeValidator(folder_or_name), PlainSerializer(model_name, when_used="json")
]
"""A path, which is absolute once validated, `pretrained`, or a name on the Hugging Face Hub."""

FoldersOrNames = Annotated[list[FolderOrName], BeforeValidator(as_list)]


def _leaves(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else list(as_list(value))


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
        for name, field in type(self).model_fields.items():
            given = values.get(field.alias or name)
            for one, read in zip(_leaves(given), _leaves(getattr(self, name)), strict=False):
                if isinstance(one, bool) and type(read) in (int, float):  # pydantic allows it.
                    raise InputError(f"Parameter {name} is {given}, but it must be a number.")

    @classmethod
    def names(cls) -> list[str]:
        """Return the parameters' names as users write them."""
        return list(cls.fields())

    @classmethod
    def fields(cls) -> dict[str, pydantic.fields.FieldInfo]:
        """Return each parameter's type, default and help, under its name as users write it."""
        return {f.alias or name: f for name, f in cls.model_fields.items() if name != _USERS}

    @classmethod
    def parse(cls, name: str, text: str) -> Any:
        """Read a parameter's value from a command line: as YAML, unless the parameter is text."""
        return parse_value(name, text, is_text=cls.fields()[name].annotation is str)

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
        return f"Parameter {name} is {problem['input']!r:.200}, but {cause}."

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some values changed."""
        return type(self)(**{**self.model_dump(by_alias=True), **changes})


class StageSettings(Settings):
    """The parameters that every notebook takes, and those that its user has added.

    A user's parameter is an attribute like any other. It is declared in the notebook's parameters
    cell, or in Python as `user_parameters={"name": value}`; any other unknown name is refused.
    """

    stage: ClassVar[str]
    """The notebook's name, which is also the name of its folder in `run_dir`."""
    operational: ClassVar[frozenset[str]] = frozenset()
    """Parameters that cannot change the result, so that changing them rebuilds nothing."""
    located: ClassVar[frozenset[str]] = frozenset()
    """Parameters that only say where something in `inputs` lies, whose content counts instead."""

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
    user_parameters: dict[str, Any] = Field({}, exclude_if=lambda values: not values)

    @pydantic.model_validator(mode="after")
    def _check_user_parameters(self) -> Self:
        for name, value in self.user_parameters.items():
            if name in {*self.names(), *type(self).model_fields} or hasattr(type(self), name):
                raise ValueError(f"Parameter {name}: the settings use that name. Choose another.")
            try:
                json.dumps(value, allow_nan=False)
                self.user_parameters[name] = deepcopy(value)  # Later cells cannot change it.
            except (TypeError, ValueError, RecursionError):
                raise ValueError(
                    f"Parameter {name} is {value!r:.60}, which cannot be recorded. Give it "
                    "numbers, text, lists or maps, or move it out of the parameters cell."
                ) from None
        return self

    if not TYPE_CHECKING:  # mypy would take every misspelt attribute for a user's parameter.

        def __getattr__(self, name: str) -> Any:
            if name in (values := self.__dict__.get(_USERS, ())):
                return values[name]
            return super().__getattr__(name)

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some values changed, the user's own among them."""
        users = dict(changes.pop(_USERS, self.user_parameters))
        for name in users.keys() & changes.keys():
            users[name] = _like(users[name], name, changes.pop(name))
        if users and (unknown := changes.keys() - {*self.names()}):
            name = min(unknown)
            raise InputError(f"Unknown parameter {name!r}. {nearest(name, self.parameters())}")
        return super().replace(**changes, user_parameters=users)

    @property
    def folder(self) -> Path:
        """Where this stage writes."""
        return Path(self.run_dir) / self.stage

    def needs(self) -> tuple[str, ...]:
        """Name the upstream stages whose outputs these settings read."""
        return ()

    def inputs(self) -> Inputs:
        """Return the files that the stage reads."""
        return {}

    def resolved(self) -> dict[str, Any]:
        """Return the values behind the settings' names, such as those of a recipe."""
        return {}

    def stored_resolved(self, manifest: Any) -> dict[str, Any]:
        """Return what `resolved` gave for a result. Earlier releases may have it elsewhere."""
        return manifest.resolved

    def check(self) -> None:
        """Raise `InputError` for what would fail a long run. Upstream stages may not exist yet."""

    def check_upstream(self, planned: Mapping[str, "StageSettings"]) -> None:
        """Raise `InputError` if a stage that this one needs is planned in a way that it cannot use.

        `planned` holds the settings of every stage in the plan, by its name.
        """

    def is_costly(self, reason: Reason) -> bool:
        """Say whether rebuilding for this reason would replace a protected result with another."""
        return reason.kind != "output"

    def recorded(self) -> dict[str, Any]:
        """Return the values as JSON; passing them to the class gives these settings back.

        A parameter of the user's that is named like a credential is left out.
        """
        values = self.model_dump(mode="json", by_alias=True, exclude={"run_dir", "force"})
        users = without_secrets(values.pop(_USERS, {}))
        return values | ({_USERS: users} if users else {})

    def parameters(self) -> dict[str, Any]:
        """Return the values as a notebook takes them, with the user's among the rest."""
        return flat_settings(self.recorded()) | self.user_parameters

    def differences(self, recorded: Mapping[str, Any]) -> list[Reason]:
        """Describe each setting that differs from `recorded`, and can change the result."""
        return differences(self.identity_of(recorded), self.identity())

    def moved_since(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `located` parameters that name other places than `recorded` does."""
        old, now = self.identity_of(recorded), self.recorded()
        return {name: now[name] for name in self.located if old.get(name, now[name]) != now[name]}

    def identity_of(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Return what `identity` gave for recorded settings. A newer parameter had its default."""
        defaults = (
            type(self).model_construct().model_dump(mode="json", by_alias=True, warnings=False)
        )
        ignored = set(self.names()) - self.identity().keys()
        values = defaults | flat_settings(recorded)
        users = [k for k in values if k.isidentifier() and k not in (*self.names(), RESOLVED)]
        values |= without_secrets({name: values.pop(name) for name in users})
        return {k: v for k, v in values.items() if k not in ignored}

    def identity(self) -> dict[str, Any]:
        """Return the recorded values that can change the result."""
        ignored = self.operational | {"profile"}
        return {k: v for k, v in flat_settings(self.recorded()).items() if k not in ignored}

    @classmethod
    def from_notebook(cls, namespace: MutableMapping[str, Any]) -> Self:
        """Read the settings from a notebook's `globals()`, as they are now.

        A name that the user added to the parameters cell is theirs; an unknown one from papermill
        is refused. Text from papermill is parsed as `nawah run -p` parses it, in `namespace` too.
        """
        global _last_read
        settings = cls._read(namespace)
        cls.refuse_misspelt(settings.user_parameters, namespace)
        _last_read = _Reading(settings, namespace, len(namespace.get("In", [])))
        return settings

    @classmethod
    def refuse_misspelt(cls, names: Iterable[str], present: Container[str]) -> None:
        """Refuse a name that the user added to the parameters cell if it looks like one of ours.

        Less likeness is enough if ours is not among those `present`: the slip has taken its place.
        """
        absent = [one for one in cls.names() if one not in present]
        for name in names:
            close = [one for one in cls.names() if sorted(one) == sorted(name.lower())]
            close += difflib.get_close_matches(name.lower(), cls.names(), 1, _NEAR)
            if close := close + difflib.get_close_matches(name.lower(), absent, 1, _NEAR_ABSENT):
                raise InputError(
                    f"Unknown parameter {name!r}. Did you mean {close[0]!r}? If it is a parameter "
                    "of your own, give it a name that differs more."
                )

    @classmethod
    def _read(cls, namespace: MutableMapping[str, Any]) -> Self:
        names = cls.names()
        declared, injected = declared_parameters(namespace.get("In", []), names)
        users = [name for name in declared if name not in names and name in namespace]
        for name in sorted(injected & namespace.keys()):
            value = namespace[name]
            if name in users:
                namespace[name] = _like(declared[name], name, value)
            elif name not in names:
                raise InputError(f"Unknown parameter {name!r}. {nearest(name, [*names, *users])}")
            elif isinstance(value, str) and cls.fields()[name].annotation is not str:
                namespace[name] = parse_value(name, value)
        return cls(
            **{name: namespace[name] for name in names if name in namespace},
            user_parameters={name: namespace[name] for name in users},
        )

    def replaced_parameters(self) -> dict[str, Any]:
        """Return the notebook's parameters that one of its cells changed to make these settings."""
        if not (_last_read and _last_read.settings.folder == self.folder):
            return {}
        read = _last_read.settings.deciding()
        return {one.name: read[one.name] for one in describe_changes(self.deciding(), read)}

    def deciding(self) -> dict[str, Any]:
        """Return `identity`, and the parameters that count by what they are `resolved` to."""
        resolved = self.resolved()
        return {k: v for k, v in self.recorded().items() if k in resolved} | self.identity()

    def require_current(self) -> None:
        """Refuse a notebook's settings if its parameters cell has since been given other values."""
        if not (_last_read and _last_read.settings is self):
            return
        namespace = _last_read.namespace
        if not declared_parameters(namespace.get("In", [])[_last_read.cells :], self.names())[0]:
            return
        then, now = (flat_settings(one.model_dump()) for one in (self, self._read(namespace)))
        if changes := describe_changes(then, now):
            raise InputError(
                f"The parameters have changed since `settings` was made: {'; '.join(changes)}. "
                "Run the cell that calls from_notebook again, and then this one."
            )


class _Reading(NamedTuple):
    """The settings that a notebook read, and how many cells it had run by then."""

    settings: StageSettings
    namespace: MutableMapping[str, Any]
    cells: int


_last_read: _Reading | None = None


def _like(default: Any, name: str, value: Any) -> Any:
    """Read a new value of a user's parameter, whose only declared type is that of its default."""
    if isinstance(default, str):
        return str(value) if isinstance(value, int | float) else value
    if not isinstance(value, str):
        return value
    parsed = parse_value(name, value)
    if isinstance(parsed, str) and default is not None:
        raise InputError(f"Parameter {name} is {value!r}, but it must be like {default!r}.")
    return parsed


def flat_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return recorded settings with the user's own parameters among the rest."""
    ours = {name: value for name, value in recorded.items() if name != _USERS}
    return ours | recorded.get(_USERS, {})
