"""The lines of a text file."""

import gzip
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from calibrant.data.formats.table import SAMPLED_ROWS
from calibrant.errors import InputError

MAX_LINE = 1 << 26
HEAD_CHARACTERS = 1 << 22


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each line with its end, which is always a line feed."""
    number = 0
    opener = gzip.open if path.suffix.casefold() == ".gz" else open
    try:
        # Bad bytes are let through the decoder, which works in blocks, and caught on their own line.
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{path} line {number + 1} is longer than the limit of {MAX_LINE:,} characters.")
                if b"\0" in line.encode():
                    raise UnicodeError
                number += 1
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(
            f"{path} line {number + 1} is not {encoding.removesuffix('-sig').upper()} text. "
            "Save the file as UTF-8, or name its encoding, as in --set reading.encoding=cp1252 (or utf-16)."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is no gzip file ({error}). Save it again.") from None


def first_lines(path: Path, encoding: str) -> list[str]:
    """Enough to tell the file's layout."""
    lines, size = [], 0
    for line in islice(read_lines(path, encoding), SAMPLED_ROWS):
        lines.append(line)
        if (size := size + len(line)) > HEAD_CHARACTERS:
            break
    return lines
