"""The settings that say how words are cut into morphs, and how strongly that steers BPE."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.paths import portable, resolve
from nawah_lib.runs.settings import Locations, Settings, as_list

MORFESSOR = "morfessor"


def hundredths(alpha: float) -> int:
    """Return alpha as the trainer takes it, refusing one that it could only round."""
    if not 0 <= alpha <= 1:
        raise InputError(f"alpha is {alpha}, but it must be from 0 to 1.")
    if abs(100 * alpha - round(100 * alpha)) > 1e-6:
        raise InputError(f"alpha is {alpha}, but it must be in hundredths, such as {alpha:.2f}.")
    return round(100 * alpha)


Alpha = Annotated[float, AfterValidator(lambda alpha: hundredths(alpha) / 100)]


def _files(value: Any) -> Any:
    """Let language -> files stand for all the files, since a word shows its language itself."""
    if isinstance(value, Mapping):
        return [file for files in value.values() for file in as_list(files)]
    return value


def _segmentation(value: Any) -> str | list[str]:
    names = [str(name) for name in as_list(_files(value))]
    if [name.lower() for name in names] in ([], [MORFESSOR]):
        return MORFESSOR
    return [resolve(name) for name in names]


def _stored(value: str | list[str]) -> str | list[str]:
    return value if isinstance(value, str) else [portable(name) for name in value]


class SegmentOptions(Settings):
    """Which segmenter to use."""

    segmentation: Annotated[
        str | list[str],
        BeforeValidator(_segmentation),
        PlainSerializer(_stored, when_used="json"),
    ] = MORFESSOR
    """`"morfessor"`, or lexicon files."""
    annotations: Annotated[Locations, BeforeValidator(_files)] = []
    """Lexicon files that make Morfessor semi-supervised."""
    morfessor_types: int = Field(50_000, ge=1)
    """How many of each script's most frequent words Morfessor learns from."""

    @model_validator(mode="after")
    def _annotations_need_morfessor(self) -> Self:
        if self.annotations and self.segmentation != MORFESSOR:
            raise ValueError(
                "annotations teach Morfessor, but segmentation names a lexicon. "
                "Set segmentation to morfessor, or list the annotations among its files."
            )
        return self

    def segmentation_files(self) -> list[str]:
        """Return the files whose words steer the training: the lexicons, or the annotations."""
        return self.annotations if isinstance(self.segmentation, str) else self.segmentation
