import os
import stat

import pytest
from support.unprivileged import without_root

from calibrant.store.objects import Store
from calibrant.store.runs import runs_folder
from calibrant.store.served import prefect_folder
from calibrant.tracking.location import mlflow_folder


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("umask", "artifact"), [(0o000, 0o444), (0o027, 0o440), (0o077, 0o400)])
def test_a_new_home_is_private_and_artifacts_follow_the_umask(tmp_path, umask, artifact):
    before = os.umask(umask)
    try:
        (tmp_path / "mlflow").mkdir()
        store = Store(tmp_path)
        assert {mode(folder) for folder in (store.root, mlflow_folder(tmp_path), prefect_folder(tmp_path))} == {0o700}
        assert mode(store.path(store.put_bytes(b"rows", ".bin"))) == artifact
    finally:
        os.umask(before)


def test_a_home_that_its_owner_has_shared_stays_shared(store):
    store.root.chmod(0o2770)
    assert mode(Store(store.home).root) == 0o2770


def test_a_closed_home_is_said_to_be_private(store):
    store.root.chmod(0)
    done = without_root("import calibrant.__main__", "inspect", "--home", store.home)
    store.root.chmod(0o700)
    assert (done.returncode, "is private to another user" in done.stderr) == (2, True)


def test_gc_removes_nothing_while_the_runs_cannot_be_listed(store):
    kept = store.path(store.put_bytes(b"rows", ".bin"))
    (runs := runs_folder(store)).mkdir(exist_ok=True)
    runs.chmod(0)
    done = without_root("import calibrant.__main__", "gc", "--keep-runs", "5", "--home", store.home)
    runs.chmod(0o700)
    assert done.returncode and "Permission denied" in done.stderr and kept.exists()
