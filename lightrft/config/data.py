"""The `data` section."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from lightrft.config.section import Section

Column = Literal[
    "prompt", "audio", "image", "video", "start", "end", "answer", "choices", "completion", "chosen", "rejected", "id"
]


class VideoConfig(Section):
    """How frames and sound are taken from a video."""

    fps: PositiveFloat = Field(2.0, description="Frames sampled a second, or fewer to stay within max_frames.")
    max_frames: int = Field(32, ge=2, description="The most frames of one video. They always span its whole length.")
    sound: bool = Field(False, description="Give Qwen2.5-Omni each video's sound track, aligned with its frames.")


class DataConfig(Section):
    """Where the rows come from, and how they become prompts."""

    train: str | list[str] | dict[str, PositiveFloat] | None = Field(
        None, description="A file, folder, glob or hub data set; a list of them; or each with its weight in a mix."
    )
    eval: str | list[str] | None = Field(None, description="The same, held out, without weights.")
    subset: str | None = Field(None, description="The subset of a folder or a hub data set.")
    split: str | None = Field(None, description="The split of data.train. Default: train. Elsewhere, SOURCE#SPLIT.")
    columns: dict[Column, str | None] = Field({}, description="Your name for each standard column. null: ignore it.")
    template: str | None = Field(None, description="Makes the prompt from columns, as in {question} {choices}.")
    system: str | None = Field(None, description="A system prompt for the rows that have none.")
    max_prompt_tokens: PositiveInt | None = Field(None, description="A longer prompt, media expanded, is refused.")
    crop_audio: bool = Field(False, description="Crop clips to the longest that the model supports, and count them.")
    video: VideoConfig = VideoConfig()
    skip_bad_rows: bool = Field(False, description="List and skip the rows that have problems, instead of stopping.")
    workers: NonNegativeInt = Field(4, description="Workers a rank, to validate rows and prefetch media. 0: none.")

    @field_validator("train", "eval", mode="wrap")
    @classmethod
    def _names_sources(cls, value: Any, validate: Any) -> Any:
        try:
            if (sources := validate(value)) is None or (sources and all(sources)):
                return sources
        except ValueError:  # pydantic would give a line for each form
            pass
        raise ValueError(f"expected a source, a list of them, or for training a weight above 0 for each; got {value!r}")
