"""How a generative model is called. Inputs go by name, and outputs by their place."""

from calibrant.records import Record

# A prompt and a few steps show how a language model's error grows. After an encoder, the steps are all there is.
STEPS_AFTER_A_PROMPT, STEPS_AFTER_AN_ENCODER, STEPS_FOR_TEXT = 16, 48, 256


def own_name(output: str) -> str:
    """As its file has it, without the prefix of a folder's part."""
    return output.rpartition(".onnx:")[2]


class Cache(Record):
    """One tensor of keys or values."""

    key: str
    """The same for each call that reads or writes it."""
    past: str | None
    present: int | None
    empty: tuple[int, ...] = ()
    """The shape that `past` has before the first token."""


class DecoderCall(Record):
    """The ports of a decoder, by what they are for."""

    tokens: str
    mask: str | None
    positions: str | None
    cache_positions: str | None
    token_types: str | None
    switch: str | None
    """True where a merged decoder is to take its cached branch."""
    encoded: str | None = None
    encoded_mask: str | None = None
    given: tuple[str, ...]
    """Inputs that come from the data, and are the same in each step."""
    caches: tuple[Cache, ...]
    types: dict[str, str]
    """The element type of each input."""
    logits: int
    others: tuple[int, ...] = ()
    """Outputs that no later step reads, such as a second head."""

    @property
    def pasts(self) -> list[str]:
        return [cache.past for cache in self.caches if cache.past]


class EncoderCall(Record):
    """The encoder is the first part, and its first output goes to the decoder."""

    mask: str | None


class Generation(Record):
    encoder: EncoderCall | None
    first: DecoderCall
    later: DecoderCall
    """The calls without and with a past: the same, unless they are two files."""
    logits: str
    others: tuple[str, ...] = ()
    """What the model's user calls the first call's outputs."""
    start: tuple[tuple[int, ...], ...]
    """After an encoder, the tokens that the decoder begins with: for each place, those that it may choose from."""
    ends: tuple[int, ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    new_tokens: int
    most_positions: int | None
    scores_every_token: bool
    """Whether a metric reads the logits of the whole prompt. If not, some of its positions stand for it."""
    writes_text: bool
    """Whether a metric reads what each model would generate by itself."""
    takes_batches: bool = False
    lengthened: bool = False
    """Whether some prompts are joined into longer ones."""

    def before_the_gate(self, steps: int) -> Generation:
        """For calibrating and choosing, which need no metric, and few steps where those repeat the prompt's work."""
        most = STEPS_AFTER_AN_ENCODER if self.encoder else steps
        changes = {"scores_every_token": False, "writes_text": False, "new_tokens": min(self.new_tokens, most)}
        return self.model_copy(update=changes)
