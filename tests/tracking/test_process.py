import os
import subprocess
import sys
from contextlib import closing

import pytest

from calibrant.errors import TrackingError
from calibrant.tracking.process import Tracker
from calibrant.tracking.registry import find_alias

# Functions travel by name, so these need a module that the tracker's process can import.
REQUESTS = """
import os, sys

def fail(client, store):
    print("GET /bucket/model?X-Amz-Signature=s1gned, for ann with pa55word")
    raise ValueError(f"{client.tracking_uri} refused the header {'Bearer ' + os.environ['MLFLOW_TRACKING_TOKEN']!r}")

def crash(client, store):
    print("last words", file=sys.stderr)
    os._exit(7)
"""


def test_failures_and_last_words_reach_the_log_without_credentials(tmp_path, monkeypatch):
    (tmp_path / "failing_requests.py").write_text(REQUESTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://ann:pa55word@mlflow.invalid")  # Nothing is sent to it.
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "t0ken\n")
    from failing_requests import crash, fail

    with closing(Tracker(tmp_path)) as tracker:
        with pytest.raises(TrackingError, match=r"refused the header.*client\.log") as failure:
            tracker.call(fail)
        for request in (lambda: tracker.call(crash), lambda: tracker.call(find_alias, name="net", alias="champion")):
            with pytest.raises(TrackingError, match="ended with code 7"):
                request()
    log = (tmp_path / "mlflow" / "client.log").read_text()
    assert all(
        part in log for part in ("GET /bucket/model", "in fail", "ValueError: http://mlflow.invalid", "last words")
    )
    assert [secret for secret in ("pa55word", "t0ken", "s1gned") if secret in log + str(failure.value)] == []


def test_callers_of_the_tracker_do_not_import_mlflow():
    callers = "calibrant.flows.quantize, calibrant.flows.scheduled, calibrant.inspection.references"
    subprocess.run(
        [sys.executable, "-P", "-c", f"import sys, {callers}; sys.exit('mlflow' in sys.modules)"], check=True
    )
