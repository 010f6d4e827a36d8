"""What a model's outputs stand for, kept with the rows for the metrics that compare text or tags."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from calibrant.store.documents import Document


class Vocabulary(Document):
    symbols: dict[int, str]
    """The tag of each class, or the piece of text that a CTC model writes with it: none for its blank."""
    tokenizer: str | None = None
    """The content of the tokenizer.json that decodes generated tokens."""

    def spell(self, classes: Iterable[int]) -> str:
        return "".join(self.symbols.get(number, "") for number in classes)

    def decode(self, tokens: list[int]) -> str:
        return str(self._compiled.decode(tokens, skip_special_tokens=True))

    @cached_property
    def _compiled(self) -> Any:
        assert self.tokenizer
        return Tokenizer.from_str(self.tokenizer).compile()
