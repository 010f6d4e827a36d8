import os

import pytest

from calibrant.store.store import Store

# Tests never reach a developer's own servers or home.
for variable in ("CALIBRANT_HOME", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL", "PREFECT_API_KEY"):
    os.environ.pop(variable, None)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "home")
