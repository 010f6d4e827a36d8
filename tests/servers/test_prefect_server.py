import os
import sqlite3
from contextlib import closing
from pathlib import Path
from threading import Timer

import httpx


def test_a_request_that_reads_before_it_writes_waits_for_another_writer(prefect):
    url, login = os.environ["PREFECT_API_URL"], tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))
    with httpx.Client(base_url=url, auth=login, trust_env=False, timeout=300) as http:
        flow = http.post("flows/", json={"name": "waiting"}).json()
        run = http.post("flow_runs/", json={"flow_id": flow["id"]}).json()
        database = Path(os.environ["PREFECT_HOME"], "prefect.db")
        with closing(sqlite3.connect(database, timeout=300, check_same_thread=False)) as writer:
            writer.execute("BEGIN IMMEDIATE")
            (commit := Timer(2, writer.commit)).start()
            answer = http.delete(f"flow_runs/{run['id']}")
            commit.join()
    assert answer.status_code == 204
