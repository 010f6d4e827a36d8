"""Tables, and the marked places in the docs that hold them."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from results import Results


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def with_setting(results: Results, script: str, text: str) -> str:
    if not (setting := results.get("setting", script)):
        return "Not measured."
    return "{text}\n\nMeasured by `{command}` on {machine}, with {versions}.".format(text=text, **setting)


def fill(page: Path, name: str, text: str) -> None:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    filled, count = re.subn(f"{begin}.*?{end}", lambda _: f"{begin}\n\n{text}\n\n{end}", page.read_text(), flags=re.S)
    if not count:
        sys.exit(f"{page} needs the lines {begin} and {end}. The results are kept.")
    page.write_text(filled)
