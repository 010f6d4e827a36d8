"""Keeps a home's MLflow records true wherever the home is put. MLflow knows artifacts by their absolute paths alone."""

import atexit
import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp
from urllib.parse import unquote

from calibrant.errors import redact
from calibrant.store.objects import MARKER, is_read_only
from calibrant.tracking.location import artifacts_folder, database_file, home_database, mlflow_folder

LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
# In some home's artifacts, or where MLflow puts those of the experiment `Default`.
PLACE = re.compile(r"(?:file://(?P<mlflow>.*/mlflow)/artifacts|/.*/mlruns(?=/0$))(?P<below>/.*)?")
BUSY_SECONDS = 60


def follow_home(home: Path) -> None:
    """Points the records at this home's own files, if it was moved or copied. A kill leaves all or none changed."""
    file, folder = database_file(home), artifacts_folder(home)
    if not (os.access(file, os.W_OK) and os.access(file.with_name(MARKER), os.F_OK)) or is_read_only(file.parent):
        return
    with closing(sqlite3.connect(file, timeout=BUSY_SECONDS)) as database, database:
        for table, column in LOCATIONS:
            elsewhere = f"SELECT rowid, {column} FROM {table} WHERE instr({column} || '/', ?) != 1"
            for row, uri in database.execute(elsewhere, [f"{folder.as_uri()}/"]).fetchall():
                if (place := PLACE.fullmatch(uri)) and _belongs_in(folder, place, is_experiment=table == "experiments"):
                    moved = folder.as_uri() + (place["below"] or "")
                    database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", [moved, row])
        for note in registrations_folder(home).glob("*"):
            registry, own = note.read_text(), redact(home_database(home))
            is_outdated = registry != own and re.fullmatch("sqlite:.*/mlflow/mlflow.db", registry)
            if is_outdated and database.execute("SELECT 1 FROM runs WHERE run_uuid = ?", [note.name]).fetchone():
                note.write_text(own)


def _belongs_in(folder: Path, place: re.Match[str], *, is_experiment: bool) -> bool:
    """Files that are really elsewhere stay there, and so does an experiment in a folder of the user's own."""
    if not is_experiment:
        return Path(f"{folder}{unquote(place['below'] or '')}").exists()
    old = Path(unquote(place["mlflow"] or "/"))
    # The original of a copy may be closed to us.
    return not (place["mlflow"] and os.access(old, os.X_OK)) or (old / MARKER).exists()


def registrations_folder(home: Path) -> Path:
    """For each run whose model was registered, a file that names the MLflow store."""
    return home / "store" / "registered"


def writable_home(home: Path) -> Path:
    """For looking up models: the home, or for a read-only one a stand-in that lasts as long as this process."""
    if not is_read_only(home / "store"):
        return home
    stand_in = Path(mkdtemp(prefix="calibrant-"))
    atexit.register(shutil.rmtree, stand_in)
    mlflow_folder(stand_in)
    artifacts_folder(stand_in).symlink_to(artifacts_folder(home))
    if database_file(home).exists():
        with (
            closing(sqlite3.connect(f"{database_file(home).as_uri()}?mode=ro", BUSY_SECONDS, uri=True)) as original,
            closing(sqlite3.connect(database_file(stand_in))) as copy,
        ):
            original.backup(copy)
    return stand_in
