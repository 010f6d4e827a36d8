"""What the runs now going use, so that `gc` can work beside them."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calibrant.records import Ref
from calibrant.store.locks import held_file, is_held, locked
from calibrant.store.objects import Store


class ClaimingStore(Store):
    """The store as a step sees it. An artifact that it finds or writes outlasts every run now going."""

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self.claims, self.leases, self.sweep_lock = (self.root / name for name in ("claims", "leases", "gc.lock"))
        self.claims.mkdir(exist_ok=True)
        self.leases.mkdir(exist_ok=True)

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
        for path in self.leases.glob("*.lease"):
            with suppress(FileNotFoundError):
                if is_held(path):
                    starts.append(path.stat().st_mtime)
        return min(starts)

    def _is_sound(self, ref: Ref) -> bool:
        # A sweep either sees the claim, or has ended before the artifact is looked for.
        with locked(self.sweep_lock, shared=True):
            (self.claims / Path(ref).name).touch()
        return super()._is_sound(ref)
