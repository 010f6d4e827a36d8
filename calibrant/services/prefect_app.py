"""The Prefect server's process: `python -m calibrant.services.prefect_app SOCKET [--full]`."""

import socket
import sys
from pathlib import Path

from calibrant.services.children import end_with_parent
from calibrant.store.locks import locked


def main() -> None:
    end_with_parent()
    import os
    os.environ.update(PREFECT_SERVER_DATABASE_MIGRATE_ON_START="false", PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false", PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION="false")
    import prefect
    import uvicorn
    from prefect.server.api.server import create_app

    with locked(Path("migration.lock")):
        stamp = Path("schema-version")
        if not (Path("prefect.db").exists() and stamp.exists() and stamp.read_text() == prefect.__version__):
            from prefect.server.database.alembic_commands import alembic_upgrade

            import anyio
            anyio.run(anyio.to_thread.run_sync, alembic_upgrade)
            stamp.write_text(prefect.__version__)
    app = create_app(ephemeral="--full" not in sys.argv)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
