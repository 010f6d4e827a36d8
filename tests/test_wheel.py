import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"calibrant": "calibrant", "conf": "calibrant/conf", "flows": "calibrant/flows", "tasks": "calibrant/tasks"}


def test_the_wheel_has_every_file_under_one_name(tmp_path):
    source, expected = tmp_path / "source", set()
    for folder, installed in FOLDERS.items():
        copy = shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        expected |= {f"{installed}/{path.relative_to(copy)}" for path in copy.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)

    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")
    # A user's own `flows` and `tasks` are in the way of nothing.
    for name in ("flows.py", "tasks.py", "conf.py"):
        (tmp_path / "site" / name).write_text("raise SystemExit('the wrong module')")
    code = "import calibrant.flows.quantize as flow; print(flow.__file__)"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert Path(found.strip()) == tmp_path / "site/calibrant/flows/quantize.py"
