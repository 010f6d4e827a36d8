"""A scheduled job whose model, data and result are in a bucket."""

import onnx
from support.flow import write_tiny_job
from support.folders import contents
from support.s3 import KEY, SECRET
from support.serving import mlflow_of

from calibrant import progress
from calibrant.cli.main import main
from calibrant.flows.scheduled import job_flow


def test_it_outlasts_an_outage_and_then_knows_that_nothing_has_changed(
    prefect, home, s3, bucket, tmp_path, monkeypatch, capfd
):
    out = f"s3://{bucket}/serving/int8.onnx"
    job = write_tiny_job(tmp_path / "job", model=f"s3://{bucket}/model.onnx", data=f"s3://{bucket}/*.npz", out=out)
    s3.put(bucket, inputs := contents(job.parent))

    def run():
        return job_flow(str(job), str(home), return_state=True)

    def stop_at_the_end(title, *_):
        if title.startswith("register"):
            s3.stop()

    with monkeypatch.context() as patch:
        patch.setattr(progress, "listeners", [stop_at_the_end])
        failed = run()
    s3.start()
    assert failed.is_failed()
    assert f"The bucket of {out} did not answer" in failed.message
    assert s3.contents(bucket) == inputs

    assert run().is_completed()
    client = mlflow_of(home)
    [version] = client.search_model_versions()
    assert client.get_model_version_by_alias("tiny-int8", "champion").version == version.version
    result = s3.files.cat_file(out)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load_from_string(result).graph.node}

    s3.put(bucket, inputs)
    s3.downloads()
    assert (run().name, s3.downloads()) == ("Unchanged", [])

    assert main(["export", "latest", "--out", f"s3://{bucket}/copy.onnx", "--home", str(home)]) == 0
    assert s3.files.cat_file(f"{bucket}/copy.onnx") == result
    assert main(["export", "latest", "--out", f"s3://{bucket}/model.onnx", "--home", str(home)]) == 2
    assert main(["diff", "latest", out, "--home", str(home)]) == 0
    printed = capfd.readouterr()
    assert "The graphs are the same" in printed.out
    for text in (*contents(home).values(), printed.out.encode(), printed.err.encode()):
        assert KEY.encode() not in text and SECRET.encode() not in text
