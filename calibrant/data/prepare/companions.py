"""The files that come with a model and say how its data is prepared."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from calibrant.config.reading import ReadOptions
from calibrant.data.formats.table import WORD_NAMES, Table, find_column
from calibrant.data.input_names import TOKEN_IDS
from calibrant.errors import InputError
from calibrant.modelio.hub import SCHEME, HubFile
from calibrant.modelio.locate import sibling
from calibrant.paths import is_file

MAX_SETTINGS_BYTES = 1 << 26


class Companions:
    """Each is looked for only when it is needed: on the hub, that is a request."""

    def __init__(self, model: str | None, options: ReadOptions) -> None:
        self._model, self._options = model, options

    @cached_property
    def tokenizer(self) -> Path | None:
        return self._find("tokenizer.json", self._options.tokenizer)

    @cached_property
    def tokenizer_settings(self) -> Path | None:
        named = self._options.tokenizer
        beside = _address("tokenizer.json", named) if named else self._model
        return sibling(beside, "tokenizer_config.json") if beside else None

    @cached_property
    def preprocessor(self) -> Path | None:
        if self._options.image.preprocessor is False:
            return None
        return self._find(
            "preprocessor_config.json", self._options.image.preprocessor or self._options.audio.preprocessor
        )

    @cached_property
    def ctc_vocabulary(self) -> Path | None:
        return self._find("vocab.json", None)

    @cached_property
    def model_settings(self) -> Path | None:
        return self._find("config.json", None)

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        return read_settings(self.model_settings) | read_settings(self._find("generation_config.json", None))

    @cached_property
    def class_names(self) -> dict[int, str]:
        listing = read_settings(self.model_settings).get("id2label")
        entries = listing.items() if isinstance(listing, dict) else ()
        return {int(number): str(name) for number, name in entries if number.isdecimal()}

    def files_for(self, table: Table) -> list[Path | None]:
        """All that reading this table may consult."""
        has_text = table.texts or may_hide_padding(table) or find_column(table.columns, *WORD_NAMES)
        files = [self.tokenizer, self.tokenizer_settings] if has_text else []
        files += [self.ctc_vocabulary] if table.texts else []
        files += [self.preprocessor] if table.media else []
        return [*files, self.model_settings] if files or table.may_name_classes else []

    def _find(self, name: str, named: str | None) -> Path | None:
        if named is None:
            return sibling(self._model, name) if self._model else None
        address = _address(name, named)
        path = HubFile.parse(address).download() if address.startswith(SCHEME) else Path(address)
        if path is None or not is_file(path):
            raise InputError(f"{address} does not exist. Name a {name}, or the folder that holds it.")
        return path


def may_hide_padding(table: Table) -> bool:
    """Token ids: only the tokenizer knows which of them are padding."""
    return find_column(table.columns, *TOKEN_IDS) is not None


def read_settings(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise InputError(f"{path} is larger than the limit of 64 MiB for settings.")
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Fix it, or fetch it again.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold one JSON object. Fix it, or fetch it again.")
    return settings


def _address(name: str, named: str) -> str:
    """The file, where its folder or its repository was named."""
    is_folder = not named.partition(".json@")[1] and not named.endswith(".json") and not Path(named).is_file()
    return f"{named.rstrip('/')}/{name}" if is_folder else named
