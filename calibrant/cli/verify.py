"""`calibrant verify`."""

import json

import typer

from calibrant.cli.options import Home, Json, opened_home


def verify(home: Home = None, as_json: Json = False) -> None:
    """Check every artifact against its name. Exits with 1 if one is damaged or missing."""
    from calibrant.store.verify import existing_store, verify_store

    found = verify_store(existing_store(opened_home(home)))
    problems = {"damaged": list(map(str, found.damaged)), "missing": list(map(str, found.missing))}
    is_sound = not any(problems.values())
    summary = f"Checked {found.checked} artifacts ({found.checked_bytes / 1e6:.1f} MB): " + (
        "all are intact."
        if is_sound
        else f"{len(found.damaged)} damaged, {len(found.missing)} missing. A run that needs one makes it again."
    )
    if as_json:
        status = {"status": "intact"} if is_sound else {"status": "damaged", "error": summary}
        print(json.dumps(status | {"checked": found.checked} | problems))
    else:
        print(*(f"{kind}: {path}" for kind, paths in problems.items() for path in paths), summary, sep="\n")
    raise typer.Exit(0 if is_sound else 1)
