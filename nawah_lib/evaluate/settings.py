"""How task files are read, and how much work goes into their scores."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from nawah_lib.runs.settings import Settings, as_list


class DownstreamSettings(Settings):
    """Time grows with `seeds`, `epochs` and `max_length`, about in proportion to each."""

    seeds: int = Field(3, ge=1)
    epochs: int = Field(5, ge=0)  # 0 leaves fine-tuning out.
    max_length: int = Field(128, ge=4)  # Tokens of each text that the encoder reads
    batch_size: int = Field(16, ge=1)
    # None: one that suits the model's width. Several: the best on the dev split.
    learning_rates: Annotated[list[PositiveFloat], BeforeValidator(as_list)] = []
    head: Literal["mean", "stock"] = "mean"  # stock: the architecture's own classification head
    text_key: str = ""  # Empty: the column with a usual name
    label_key: str = ""
    encoding: str = "auto"
    test_share: float = Field(0.2, gt=0, lt=1)  # For a task that has no test split
