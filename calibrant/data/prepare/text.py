"""Text as the token ids that a model takes."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from calibrant.config.reading import ReadOptions
from calibrant.data.formats.table import CellError, TableRow, is_blank
from calibrant.data.prepare.companions import Companions, read_settings
from calibrant.data.prepare.input_roles import InputRoles
from calibrant.errors import InputError

USUAL_MAX_LENGTH = 512
USUAL_WINDOW = 128


class TokenPadding(NamedTuple):
    """How a tokenizer pads."""

    pad_id: int | None = None
    left: bool = False
    starts: bool = False
    ends: bool = False
    """Whether the pad token is also one that starts, or ends, a text."""


class TextEncoder:
    def __init__(self, companions: Companions, roles: InputRoles, options: ReadOptions) -> None:
        path = companions.tokenizer
        if path is None:
            raise InputError(
                "The data is text, and there is no tokenizer.json beside the model. Put it there, "
                "or name it with --set reading.tokenizer=FILE (or hf://owner/repo). Transformers makes one of most "
                "SentencePiece models: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER). "
                "For others, such as Marian's, give rows of input_ids."
            )
        self._roles, self._options = roles, options
        try:
            self._saved = Tokenizer.from_file(path)
            self._tokenizer = self._saved.compile()
        except ValueError as error:
            raise InputError(f"{path} is damaged, or is no tokenizer.json ({error}). Save it again.") from None
        self._settings = read_settings(companions.model_settings) | read_settings(companions.tokenizer_settings)
        self._max_length = self._limit()
        self._truncation = Truncation(self._max_length, direction=self._side("truncation") or "right")
        # With a mask, rows are padded later. Without one, padding is a part of what the model reads.
        fixed = None if roles.mask else roles.fixed_length
        self._padding = Padding(self._side("padding") or "right", self.pad_id or 0, length=fixed) if fixed else None

    @cached_property
    def pad_id(self) -> int | None:
        if (found := self._id_of("pad_token")) is not None:
            return found
        if self._saved.padding:
            return self._saved.padding.pad_id
        given = self._settings.get("pad_token_id")
        if isinstance(given, int) and given >= 0:
            return given
        usual = map(self._tokenizer.token_to_id, ("[PAD]", "<pad>"))
        return next((found for found in usual if found is not None), None)

    @property
    def padding(self) -> TokenPadding:
        before, after = self._special_tokens()
        ends = [*after, self._id_of("eos_token"), self._settings.get("eos_token_id")]
        return TokenPadding(self.pad_id, self._side("padding") == "left", self.pad_id in before, self.pad_id in ends)

    @property
    def predicts_tokens(self) -> bool:
        """Whether an output has a score for each token of the vocabulary at each position."""
        widths = [port.shape[-1] for port in self._roles.outputs if port.shape and len(port.shape) == 3]
        size = self._tokenizer.get_vocab_size(with_added_tokens=False)
        return bool(self._roles.caches) or any(isinstance(width, int) and width >= size for width in widths)

    def encode(self, texts: list[str]) -> dict[str, Any]:
        """The inputs for one text, or for two as one sequence."""
        try:
            encoding = self._tokenizer.encode(
                texts[0] if len(texts) == 1 else texts, padding=self._padding, truncation=self._truncation
            )
        except (ValueError, TypeError) as error:
            reason = error if isinstance(error, ValueError) else "it is not valid Unicode"
            raise CellError(f"it cannot be tokenized ({reason})") from None
        return self._inputs(np.from_dlpack(encoding.ids_dlpack), np.from_dlpack(encoding.type_ids_dlpack))

    def encode_words(self, words: list[str]) -> tuple[dict[str, Any], list[int | None]]:
        """The inputs for as many of the words as fit, and where each begins. Some make no token."""
        before, after = map(len, self._special_tokens())
        # An encoding does not tell its words, but none of its tokens spans a space.
        ends = [0]
        for count in range(1, len(words) + 1):
            if (end := len(self._plain_ids(" ".join(words[:count])))) > self._max_length - before - after:
                break
            ends.append(end)
        values = self.encode([" ".join(words[: len(ends) - 1])])
        if self._side("padding") == "left":
            before = len(values[self._roles.token_ids or ""]) - ends[-1] - after
        return values, [before + start if end > start else None for start, end in pairwise(ends)]

    def windows(self, lines: Iterable[TableRow], column: str) -> Iterator[tuple[TableRow, dict[str, Any]]]:
        """Running text in windows of equal length, each with the line that it starts on. A shorter rest is left."""
        before, after = self._special_tokens()
        wanted = self._roles.fixed_length or self._options.max_length or min(self._max_length, USUAL_WINDOW)
        length = max(1, wanted - len(before) - len(after))
        pending: list[int] = []
        for line in lines:
            if not pending:
                start = line
            pending += self._plain_ids(line.cells[column])
            whole = len(pending) // length * length
            for at in range(0, whole, length):
                ids = np.array(before + pending[at : at + length] + after)
                yield start, self._inputs(ids, np.zeros_like(ids))
                start = line
            del pending[:whole]

    def _inputs(self, ids: Any, types: Any) -> dict[str, Any]:
        roles = self._roles
        values = {roles.token_ids: ids, roles.token_types: types, roles.mask: np.ones(len(ids), np.int64)}
        return {name: value for name, value in values.items() if name}

    def _plain_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text."""
        plain, whole = self._plain_ids("a"), self._tokenizer.encode("a", padding=None, truncation=None).ids
        at = next(at for at in range(len(whole) + 1) if whole[at : at + len(plain)] == plain)
        return whole[:at], whole[at + len(plain) :]

    def _id_of(self, role: str) -> int | None:
        token = self._settings.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        return self._tokenizer.token_to_id(token) if isinstance(token, str) else None

    def _side(self, of: str) -> Literal["left", "right"] | None:
        """Of `padding` or `truncation`. As in transformers, the settings overrule tokenizer.json."""
        saved = getattr(self._saved, of)
        side = self._settings.get(f"{of}_side") or (saved and saved.direction)
        return "left" if side == "left" else "right" if side else None

    def _limit(self) -> int:
        fixed, wanted = self._roles.fixed_length, self._options.max_length
        if wanted:
            return min(wanted, fixed or wanted)
        stated = [self._settings.get(key) for key in ("model_max_length", "max_position_embeddings")]
        stated.append(self._saved.truncation and self._saved.truncation.max_length)
        return fixed or min([USUAL_MAX_LENGTH, *(limit for limit in stated if isinstance(limit, int) and limit > 1)])


def as_text(cell: object) -> str:
    if is_blank(cell):
        raise CellError("the cell is empty. The model takes text")
    if not isinstance(cell, str | int | float):
        raise CellError(f"it holds a {type(cell).__name__}. The model takes text")
    return str(cell).strip()
