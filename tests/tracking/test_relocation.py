import shutil

from support.serving import mlflow_of

from calibrant.tracking.location import artifacts_folder
from calibrant.tracking.relocation import follow_home


def test_only_what_is_in_the_home_follows_it(home, tmp_path):
    client, own = mlflow_of(home), tmp_path / "mlflow" / "artifacts"
    own.mkdir(parents=True)
    ours = client.create_experiment("ours", artifacts_folder(home).as_uri())
    theirs = client.create_experiment("theirs", own.as_uri())
    early = client.create_run(ours).info
    client.log_text(early.run_id, "", "note.txt")
    copy = shutil.copytree(home, tmp_path / "copy")
    # A run whose files are in the original alone.
    late = mlflow_of(copy).create_run(ours).info
    mlflow_of(copy).log_text(late.run_id, "", "note.txt")

    follow_home(copy)
    client, here = mlflow_of(copy), artifacts_folder(copy).as_uri()
    places = [client.get_experiment(each).artifact_location for each in ("0", ours, theirs)]
    assert places == [f"{here}/0", here, own.as_uri()]
    assert client.get_run(early.run_id).info.artifact_uri == f"{here}/{early.run_id}/artifacts"
    assert client.get_run(late.run_id).info.artifact_uri == late.artifact_uri
