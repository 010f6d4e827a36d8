"""How the user's files become rows, and how the rows are divided."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from calibrant.config.section import Section

Side = Annotated[int, Field(ge=1, le=16384)]
SampleRate = Annotated[int, Field(ge=1000, le=384_000)]


class ImageOptions(Section):
    """Each setting overrides what `preprocessor_config.json` says."""

    resize: Side | tuple[Side, Side] | None = None
    """The length of the shorter side, or [height, width]."""
    longest: Side | None = None
    """The most that the longer side may be, where `resize` is the shorter one."""
    crop: Side | tuple[Side, Side] | None = None
    """The centre crop after resizing: one side, or [height, width]."""
    letterbox: Literal["centre", "corner", False] | None = None
    """Fits the whole image into the size unstretched, in the middle or at the top left, and fills the rest."""
    fill: int = Field(default=114, ge=0, le=255)
    """The grey around a letterboxed image."""
    multiple_of: Side | None = None
    """What the sides that the model leaves free must be multiples of. They are resized, or with `letterbox` filled."""
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] | None = None
    """The resizing filter. Bilinear if nothing names one."""
    scale: PositiveFloat | None = None
    """What pixels of 0 to 255 are multiplied by first. 1/255 if only `mean` or `std` is set."""
    mean: float | tuple[float, ...] | None = None
    """Subtracted after scaling: one number, or one for each of the model's channels."""
    std: PositiveFloat | tuple[PositiveFloat, ...] | None = None
    """The deviation that pixels are divided by last."""
    layout: Literal["nchw", "nhwc"] | None = None
    """The order of the input's axes, where its shape does not tell."""
    channels: Literal["rgb", "bgr"] | None = None
    """The order of the colours. RGB if nothing names it."""
    preprocessor: str | Literal[False] | None = None
    """A `preprocessor_config.json` other than the model's: a file or an hf:// address. False reads none."""
    max_images: PositiveInt = 2048
    """Of more image files than this, a sample of this many is read."""

    @field_validator("letterbox", mode="before")
    @classmethod
    def _spell(cls, given: object) -> object:
        return "centre" if given in (True, "center") else given


class AudioOptions(Section):
    sample_rate: SampleRate | None = None
    """The rate in Hz that the model takes. Without a `preprocessor_config.json`, it gets the plain samples."""
    max_seconds: float = Field(default=30, ge=0.1, le=600)
    """The longest window of a clip, for a model that takes any length."""
    preprocessor: str | None = None
    """A `preprocessor_config.json` other than the one beside the model: a file or an hf:// address."""
    max_clips: PositiveInt = 512
    """Of more clips than this in a folder or a table, a sample of this many is read."""


class ReadOptions(Section):
    label: str | Literal[False] | None = None
    """The column of labels, if it is not called `label`. False ignores labels."""
    classes: tuple[str, ...] | None = None
    """Class names in the order of the model's scores, where no `config.json` beside the model lists them."""
    category_ids: bool = False
    """Whether a detector's class numbers are the ids in a COCO file. By default names tell, or else the ids' order."""
    tags: tuple[str, ...] | Literal["model"] | None = None
    """The names of the numbers that words are tagged with, in order; `model` if they are the model's own classes."""
    columns: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """The column for an input of the model where their names differ, or a list with a column for each of its values."""
    constants: dict[str, float | tuple[float, ...]] = Field(default_factory=dict)
    """An input's value in every row, such as a sample rate. One number fills the input's shape."""
    text: Annotated[tuple[str, ...], Field(min_length=1, max_length=2)] | None = None
    """The column of text, or the two columns of a pair."""
    pairs: Literal["joint", "separate"] | None = None
    """Two text columns are one input (a cross-encoder) or two (an embedding model). By default the metric tells."""
    tokenizer: str | None = None
    """A `tokenizer.json` other than the one beside the model: a file or an hf:// address."""
    max_length: Annotated[int, Field(ge=2, le=1 << 20)] | None = None
    """Tokens in a row: longer texts are truncated, and running text is cut into windows of this length."""
    padded_outputs: Literal["read", "unread"] | None = None
    """Whether you read the outputs at padded positions. By default only where the mask hides real tokens."""
    windows: bool | None = None
    """Whether a .txt file is running text, not one sample a line. By default it is for a language model."""
    new_tokens: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The most tokens that the gate has a generative model make from a row: 16 after a prompt, 48 after an encoder."""
    encoding: str = "utf-8-sig"
    """The encoding of text files. The default is UTF-8, with or without a byte-order mark."""
    header: bool | None = None
    """Whether the first row of a CSV, TSV or .txt table names its columns. By default the rows below it tell."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, for cells such as 1.677 and 2,615. By default the file's other numbers tell."""
    batched: bool | None = None
    """Whether axis 0 of every input and output counts samples. By default the declared shapes tell."""
    image: ImageOptions = ImageOptions()
    audio: AudioOptions = AudioOptions()

    @field_validator("text", mode="before")
    @classmethod
    def _one_column(cls, text: object) -> object:
        return (text,) if isinstance(text, str) else text

    @field_validator("columns", mode="before")
    @classmethod
    def _listed_columns(cls, columns: object) -> object:
        if not isinstance(columns, dict):
            return columns
        # YAML reads the names that pandas gives, 0, 1 and 2, as numbers.
        listed = {name: given if isinstance(given, list | tuple) else [given] for name, given in columns.items()}
        return {name: [str(column) for column in given] for name, given in listed.items()}

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("Python knows no text encoding of this name; try cp1252 or utf-16") from None
        return encoding


class SplitOptions(Section):
    gate_share: float = Field(default=0.25, gt=0, lt=0.5)
    """The share of the data that is held out for the gate when there is no evaluation data."""
    choosing_share: float = Field(default=0.25, gt=0, le=0.5)
    """The share of the data on which precisions are chosen."""
    max_statistics_rows: PositiveInt = 1024
    """The most rows that calibration reads."""
    max_choosing_rows: PositiveInt = 256
    """The most rows that the search reads."""
    max_held_out_rows: int = Field(default=1024, ge=32)
    """The most rows that are held out for the gate. Evaluation data is always used whole."""
