"""The figures so far: a JSON Lines file in which the last line about a case and a name counts."""

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]


class Results:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path = path
        self._rows = {(row["case"], row["name"]): row for row in map(json.loads, path.read_text().splitlines())}

    def get(self, case: str, name: str) -> Row:
        return self._rows.get((case, name), {})

    def put(self, case: str, name: str, figures: Row) -> None:
        row = self._rows[case, name] = figures | {"case": case, "name": name}
        with self._path.open("a") as file:
            print(json.dumps(row), file=file)
        print(
            case,
            name,
            *(f"{key}={value}" for key, value in figures.items() if isinstance(value, str | float | int)),
            flush=True,
        )
