"""Garbage collection that knows which runs' models are registered. Importing this does not import MLflow."""

from contextlib import closing
from pathlib import Path

from calibrant.config.operations import RetentionOptions
from calibrant.store.gc import Sweep, collect_garbage
from calibrant.store.objects import Store
from calibrant.store.verify import existing_store
from calibrant.tracking.process import Tracker


def registrations_folder(store: Store) -> Path:
    """For each run whose model was registered, a file that names the MLflow store."""
    return store.root / "registered"


def note_registration(store: Store, run_id: str, registry: str) -> None:
    registrations_folder(store).mkdir(exist_ok=True)
    (registrations_folder(store) / run_id).write_text(registry)


def sweep_home(home: Path, options: RetentionOptions, *, dry_run: bool = False) -> Sweep:
    store = existing_store(home)

    def registered_runs() -> set[str]:
        with closing(Tracker(home)) as tracker:
            if not dry_run:
                tracker.call("calibrant.tracking.stale:close_stale_runs")
            # A registry that this command was not pointed at cannot be asked, so its models are taken to be in use.
            elsewhere = {path.name for path in registrations_folder(store).glob("*") if path.read_text() != tracker.uri}
            return elsewhere | set(tracker.call("calibrant.tracking.registry:registered_runs"))

    return collect_garbage(store, options, registered_runs, dry_run=dry_run)
