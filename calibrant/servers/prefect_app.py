"""The Prefect server's process: `python -m calibrant.servers.prefect_app SOCKET [--full]`, in its folder."""

import os
import sys
from importlib.metadata import version
from pathlib import Path

from calibrant.imports import quick_imports
from calibrant.servers.loopback import answer_requests, end_with_parent
from calibrant.servers.prefect_internals import make_app, upgrade_database
from calibrant.store.locks import locked

SETTINGS = {
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    # A stopping server drops the task states that wait in line, and by default writes them one at a time.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "5000",
}
FULL_SETTINGS = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "2",
    # A short interval leaves many records in a year. Prefect keeps those of the last 90 days.
    "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,flow_runs",
    "PREFECT_SERVER_UI_API_URL": "/api",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(Path("ui").absolute()),
}
PRIVATE_SETTINGS = {
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
}


def main() -> None:
    end_with_parent()
    full = "--full" in sys.argv
    os.environ.update(SETTINGS | (FULL_SETTINGS if full else PRIVATE_SETTINGS))
    with quick_imports():
        migrate()
        app = make_app(full=full)
    answer_requests(app)


def migrate() -> None:
    """Brings the database up to this Prefect's schema, once per version and one process at a time."""
    database, stamp, wanted = Path("prefect.db"), Path("schema-version"), version("prefect")
    with locked(Path("schema.lock")):
        if database.exists() and stamp.exists() and stamp.read_text() == wanted:
            return
        if not (database.exists() and stamp.exists()):
            # No server has used it yet, and SQLite keeps the half of a migration that a kill interrupted.
            for path in (stamp, *Path().glob("prefect.db*")):
                path.unlink(missing_ok=True)
        upgrade_database()
        stamp.write_text(wanted)


if __name__ == "__main__":
    main()
