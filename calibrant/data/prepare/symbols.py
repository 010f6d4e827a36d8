"""A vocabulary from the files beside the model."""

from typing import Any

from calibrant.config.reading import ReadOptions
from calibrant.data.prepare.companions import Companions, read_settings
from calibrant.data.vocabulary import Vocabulary
from calibrant.errors import InputError


def tag_names(companions: Companions, options: ReadOptions) -> dict[int, str]:
    """By the model's classes. Empty if nothing names them."""
    names = companions.class_names
    placeholders = all(name == f"LABEL_{number}" for number, name in names.items())
    return dict(enumerate(options.classes)) if options.classes else {} if placeholders else names


def text_vocabulary(companions: Companions) -> Vocabulary:
    """Both ways of reading an output as text: which one applies shows only when the model runs."""
    path = companions.tokenizer
    try:
        vocabulary = Vocabulary(symbols=_ctc_symbols(companions), tokenizer=path and path.read_text("utf-8"))
        if path and not vocabulary.symbols:
            vocabulary.decode([])
    except ValueError as error:
        raise InputError(f"{path} is damaged, or is no tokenizer.json ({error}). Save it again.") from None
    return vocabulary


def _ctc_symbols(companions: Companions) -> dict[int, str]:
    """As Wav2Vec2CTCTokenizer reads vocab.json: its pad token is the blank. Another tokenizer's has none."""
    settings, numbers = read_settings(companions.tokenizer_settings), read_settings(companions.ctc_vocabulary)
    # A model of many languages has a vocabulary for each.
    if isinstance(own := numbers.get(str(settings.get("target_lang"))), dict):
        numbers = own

    def token(key: str, usual: str) -> str:
        given: Any = settings.get(key) or usual
        return str(given.get("content") if isinstance(given, dict) else given)

    blank = token("pad_token", "[PAD]" if "[PAD]" in numbers else "<pad>")
    if blank not in numbers or "CTC" not in str(settings.get("tokenizer_class") or "CTC"):
        return {}
    silent = (blank, token("bos_token", "<s>"), token("eos_token", "</s>"), token("unk_token", "<unk>"))
    written = {token("word_delimiter_token", "|"): " "} | dict.fromkeys(silent, "")
    # Phonemes stand apart, so that each counts as a word.
    gap = " " if "Phoneme" in str(settings.get("tokenizer_class")) else ""
    return {number: written.get(piece, piece + gap) for piece, number in numbers.items() if isinstance(number, int)}
