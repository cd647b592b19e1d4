"""How task files are read, and how much work goes into their scores."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.runs.settings import Locations, as_list

MethodName = Literal[
    "majority", "tfidf", "probe_untrained", "probe", "finetune_untrained", "finetune"
]
_OF_TRAINING = ["methods", "retrieval", "epochs", "max_minutes", "noise", "batch_size"]
_OF_TRAINING += ["learning_rates", "layers", "head"]


class DownstreamSettings(TaskOptions):
    """Time grows with `seeds`, `epochs` and `max_length`, about in proportion to each."""

    methods: Annotated[list[MethodName], BeforeValidator(as_list)] = Field(
        [], description="The methods that run; all by default"
    )
    shots: int | None = Field(
        None, ge=0, description="Train nothing: score a router with so many examples of each label"
    )
    joint: bool = Field(False, description="Train one classifier on all of a task's languages")
    tests: dict[str, Annotated[Locations, Field(min_length=1)]] = Field(
        {}, description="Further test sets, each under its name"
    )
    retrieval: Locations = Field(
        [], description="Files with a column for each language, in which to find translations"
    )
    seeds: int = Field(3, ge=1, le=100, description="Runs of each method that depends on chance")
    epochs: int | None = Field(
        None, ge=0, le=1000, description="Passes of fine-tuning, or as many as suit it; 0 for none"
    )
    max_minutes: PositiveFloat | None = Field(
        None, description="Time for each fine-tune, which then makes as many passes as fit"
    )
    noise: float | None = Field(
        None, ge=0, le=2, description="Of fine-tuning's augmentation; unset, dev chooses 1 or 0"
    )
    max_length: int = Field(128, ge=4, le=2**20, description="Tokens in a window, at most")
    batch_size: int | None = Field(
        None, ge=1, le=2**16, description="Texts in a step of fine-tuning, or as many as suit it"
    )
    learning_rates: Annotated[list[PositiveFloat], BeforeValidator(as_list)] = Field(
        [], max_length=100, description="The best on dev is used; unset, the model's size sets it"
    )
    layers: int | None = Field(
        None, ge=1, description="The most layers to keep; unset, those that add little are dropped"
    )
    head: Literal["mean", "stock"] = Field(
        "mean", description="mean, or stock for the architecture's own classification head"
    )
    test_share: float = Field(0.2, gt=0, lt=1, description="Held out of a task with no test split")
    search_tokens: int = Field(
        2**27, ge=1, description="Bins are searched for test text, and sampled past so many tokens"
    )

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        if self.epochs == 0 and any(name.startswith("finetune") for name in self.methods):
            raise ValueError("With 0 epochs nothing is fine-tuned. Change epochs or methods.")
        if self.shots is not None:
            for name in (n for n in _OF_TRAINING if getattr(self, n) != self.fields()[n].default):
                raise ValueError(f"With shots nothing is trained. Leave out shots or {name}.")
        return self

    @property
    def method_names(self) -> list[str]:
        """The methods that run."""
        names = [name for name in get_args(MethodName) if name in self.methods or not self.methods]
        return [name for name in names if self.epochs != 0 or not name.startswith("finetune")]
