import pytest
from support.flow import Command

from calibrant.cli.main import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        return Command(main(list(map(str, arguments))), *capsys.readouterr())

    return run
