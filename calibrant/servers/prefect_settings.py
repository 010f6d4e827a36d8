"""The Prefect server that the user's own settings name."""

import os
import re
import subprocess
import sys
from pathlib import Path

from calibrant.errors import InputError, redact

ASK = "from prefect.settings import Settings; print(Settings().api.url or '')"


def users_server() -> str | None:
    """Its API's address, which may hold credentials. An empty PREFECT_API_URL overrules a profile."""
    if "PREFECT_API_URL" in os.environ or not _has_settings():
        return os.environ.get("PREFECT_API_URL") or None
    # In another process: Prefect reads its settings once, when it is imported, and ours depend on the answer.
    answer = subprocess.run([sys.executable, "-P", "-c", ASK], capture_output=True, text=True, check=False)
    if answer.returncode:
        reason = redact(answer.stderr.strip().rpartition("\n")[2])
        raise InputError(f"Prefect cannot read its settings: {reason}. `prefect config view` shows them.")
    return answer.stdout.strip().rpartition("\n")[2] or None


def _has_settings() -> bool:
    """Asking Prefect takes a second and makes its folder, which those who never set it up are spared."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    own = Path(os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml"), Path("prefect.toml")
    shared = Path(".env"), Path("pyproject.toml")
    return any(map(os.path.isfile, own)) or any(
        os.access(file, os.R_OK) and file.is_file() and re.search(rb"PREFECT_|tool\.prefect", file.read_bytes())
        for file in shared
    )
