"""Garbage collection that knows which runs' models are registered."""

from contextlib import closing
from pathlib import Path

from calibrant.config.operations import RetentionOptions
from calibrant.store.claims import ClaimingStore
from calibrant.store.gc import Sweep, collect_garbage
from calibrant.store.verify import existing_store
from calibrant.tracking.process import Tracker
from calibrant.tracking.registry import registered_runs
from calibrant.tracking.relocation import registrations_folder
from calibrant.tracking.stale import close_stale_runs


def sweep_home(home: Path, options: RetentionOptions, *, dry_run: bool = False) -> Sweep:
    store = ClaimingStore(existing_store(home).home)

    def in_use() -> set[str]:
        with closing(Tracker(home)) as tracker:
            if not dry_run:
                tracker.call(close_stale_runs)
            in_this_registry = set(tracker.call(registered_runs))
            # A registry that this command was not pointed at cannot be asked, so its models are taken to be in use.
            elsewhere = {path.name for path in registrations_folder(home).glob("*") if path.read_text() != tracker.uri}
            return elsewhere | in_this_registry

    return collect_garbage(store, options, in_use, dry_run=dry_run)
