"""How task files are read, and how much work goes into their scores."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from nawah_lib.runs.settings import Settings, as_list


class DownstreamSettings(Settings):
    """Time grows with `seeds`, `epochs` and `max_length`, about in proportion to each."""

    seeds: int = Field(3, ge=1, le=100, description="Runs of each method that depends on chance")
    epochs: int | None = Field(
        None,
        ge=0,
        le=1000,
        description="Passes over the training split, or as many as suit it; 0 for no fine-tuning",
    )
    max_minutes: PositiveFloat | None = Field(
        None, description="Time for each fine-tune, which then makes as many passes as fit"
    )
    max_length: int = Field(
        128, ge=4, le=2**20, description="Tokens of each text that the encoder reads"
    )
    batch_size: int | None = Field(
        None, ge=1, le=2**16, description="Texts in a step of fine-tuning, or as many as suit it"
    )
    learning_rates: Annotated[list[PositiveFloat], BeforeValidator(as_list)] = Field(
        [],
        max_length=100,
        description="The best on the dev split is used; empty for one that suits the model's width",
    )
    head: Literal["mean", "stock"] = Field(
        "mean", description="mean, or stock for the architecture's own classification head"
    )
    text_key: str = Field("", description="The text's column, if it has no usual name")
    label_key: str = Field("", description="The label's column, if it has no usual name")
    encoding: str = Field("auto", description="Of task files that are not UTF-8 or UTF-16")
    test_share: float = Field(
        0.2, gt=0, lt=1, description="The part held out of a task that has no test split"
    )
    search_tokens: int = Field(
        2**27,
        ge=1,
        description="Bins are searched for test text, and sampled past so many tokens",
    )
