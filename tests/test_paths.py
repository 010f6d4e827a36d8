import numpy as np
from support.unprivileged import without_root

from calibrant.modelio.placing import RECEIPT, Receipt, foreign_file
from calibrant.paths import exists, is_file

READ = """
import sys
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.discovery import open_files, unreadable_reported

with unreadable_reported():
    list(open_files(sys.argv[1], ReadOptions()))
"""
FOREIGN = """
import sys, pathlib
from calibrant.modelio.placing import foreign_file

print(foreign_file(pathlib.Path(sys.argv[1])))
"""


def test_files_folders_and_nothing(tmp_path):
    (file := tmp_path / "file").touch()
    places = (file, tmp_path, tmp_path / "absent", file / "below", tmp_path / "nul\0")
    assert list(map(exists, places)) == [True, True, False, False, False]
    assert list(map(is_file, places)) == [True, False, False, False, False]


def test_a_shard_that_may_be_listed_but_not_opened_is_not_passed_over(tmp_path):
    for name in ("open", "closed"):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "rows.npy", np.ones((4, 2)))
    (tmp_path / "closed").chmod(0o444)
    done = without_root(READ, tmp_path / "*" / "*.npy")
    (tmp_path / "closed").chmod(0o700)
    assert "closed/rows.npy: Permission denied" in done.stderr


def test_a_model_in_a_closed_folder_is_not_called_absent(tmp_path):
    (folder := tmp_path / "closed").mkdir(0)
    done = without_root("import calibrant.__main__", "inspect", folder / "model.onnx")
    folder.chmod(0o700)
    assert (done.returncode, "Permission denied" in done.stderr) == (2, True)


def test_an_earlier_result_is_not_replaced_while_it_holds_a_closed_folder(tmp_path):
    (tmp_path / RECEIPT).write_text(Receipt(sha256={}).model_dump_json())
    assert foreign_file(tmp_path) is None
    (tmp_path / "mine").mkdir(0)
    done = without_root(FOREIGN, tmp_path)
    (tmp_path / "mine").chmod(0o700)
    assert done.stdout == "mine\n"
