"""Garbage collection that knows which runs' models are registered, and can free the logged models of those that go."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from calibrant.config.operations import RetentionOptions
from calibrant.errors import redact
from calibrant.paths import entries
from calibrant.store.claims import ClaimingStore
from calibrant.store.gc import Sweep, collect_garbage
from calibrant.store.verify import existing_store
from calibrant.tracking.location import registry_uri
from calibrant.tracking.logged_models import forget_models, unneeded_models
from calibrant.tracking.process import Tracker
from calibrant.tracking.registry import registered_runs
from calibrant.tracking.relocation import registrations_folder
from calibrant.tracking.stale import close_stale_runs


def sweep_home(home: Path, options: RetentionOptions, *, dry_run: bool = False, with_models: bool = False) -> Sweep:
    """Logged models stay unless they are asked for: something may serve one by its `model_uri`."""
    store, registry = ClaimingStore(existing_store(home).home), redact(registry_uri(home))
    models: list[Path] = []

    def in_use() -> set[str]:
        if not dry_run:
            tracker.call(close_stale_runs)
        in_this_registry = set(tracker.call(registered_runs))
        # A registry that this command was not pointed at cannot be asked, so its models are taken to be in use.
        elsewhere = {path.name for path in entries(registrations_folder(home)) if path.read_text() != registry}
        return elsewhere | in_this_registry

    def logged_copies(kept_runs: Collection[str]) -> list[Path]:
        if with_models:
            models.extend(tracker.call(unneeded_models, kept_runs=kept_runs))
        return models

    with closing(Tracker(home)) as tracker:
        sweep = collect_garbage(store, options, in_use, logged_copies, dry_run=dry_run)
        # After the files, as on a full disk the database cannot be written until they are gone.
        if models and not dry_run:
            tracker.call(forget_models, ids=[folder.name for folder in models])
    return sweep
