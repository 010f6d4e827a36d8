"""What the runs now going use, so that `gc` can work beside them."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from calibrant.paths import entries
from calibrant.records import Ref
from calibrant.store.locks import held_file, is_held, locked
from calibrant.store.objects import Store


class ClaimingStore(Store):
    """The store as a step sees it. An artifact that it finds or writes outlasts every run now going."""

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self.claims, self.leases, self.sweep_lock = (self.root / name for name in ("claims", "leases", "gc.lock"))

    def _make_folders(self) -> None:
        super()._make_folders()
        for name in ("claims", "leases"):
            (self.root / name).mkdir(exist_ok=True)

    def without_sweeps(self) -> AbstractContextManager[None]:
        """`gc` waits for the block to end."""
        return locked(self.sweep_lock, shared=True)

    @contextmanager
    def lease(self) -> Iterator[None]:
        """Marks a run as going. `gc` spares what is claimed from now until the block, or the process, ends."""
        path = self.leases / f"{uuid.uuid4().hex}.lease"
        with held_file(path):
            try:
                yield
            finally:
                path.unlink()

    def now(self) -> float:
        """By the file system's clock, which on a shared home is not this machine's."""
        self.sweep_lock.touch()
        return self.sweep_lock.stat().st_mtime

    def busy_since(self) -> float:
        """When the oldest run now going began, or now."""
        starts = [self.now()]
        for path in entries(self.leases, ".lease"):
            with suppress(FileNotFoundError):
                if is_held(path):
                    starts.append(path.stat().st_mtime)
        return min(starts)

    def _is_sound(self, ref: Ref) -> bool:
        # A sweep either sees the claim, or has ended before the artifact is looked for.
        with self.without_sweeps():
            (self.claims / Path(ref).name).touch()
        return super()._is_sound(ref)


class ReadOnlyStore(ClaimingStore):
    """A store that this user cannot write. It leaves no claims, so its owner's `gc` waits for a lease instead."""

    def _make_folders(self) -> None:
        pass

    def without_sweeps(self) -> AbstractContextManager[None]:
        return super().without_sweeps() if self.sweep_lock.exists() else nullcontext()

    @contextmanager
    def lease(self) -> Iterator[None]:
        with self.without_sweeps():
            yield

    def _is_sound(self, ref: Ref) -> bool:
        return Store._is_sound(self, ref)
