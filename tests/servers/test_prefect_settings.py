import pytest

from calibrant.errors import InputError
from calibrant.servers.prefect_settings import users_server


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))


def test_a_project_names_a_server_unless_the_environment_overrules_it(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.prefect]\napi.url = "http://127.0.0.1:9/api"')
    assert users_server() == "http://127.0.0.1:9/api"
    monkeypatch.setenv("PREFECT_API_URL", "")
    assert users_server() is None


def test_without_settings_prefect_is_not_asked(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["prefect"]')
    assert users_server() is None and not (tmp_path / "prefect").exists()


def test_broken_settings_are_bad_input(tmp_path):
    (tmp_path / "prefect.toml").write_text("[api")
    with pytest.raises(InputError, match=r"prefect\.toml"):
        users_server()
