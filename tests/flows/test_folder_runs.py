"""A folder of several files through the flow, the registry and the commands that read a run."""

import numpy as np
import onnx
import pytest
from mlflow.models import Model
from support.flow import QUICK
from support.folders import contents, write_seq2seq
from support.generative import prompts
from support.serving import mlflow_of, mlflow_runs

import calibrant
from calibrant.cli.views import show
from calibrant.errors import InputError
from calibrant.inspection.describing import compare, describe
from calibrant.inspection.exporting import export
from calibrant.inspection.references import resolve
from calibrant.modelio.folder_files import DECODER, ENCODER, MERGED, RECEIPT, WITH_PAST

SETTINGS = QUICK | {"precision": "dynamic", "registry.name": "seq2seq", "gate.max_kl": 1}


@pytest.fixture(scope="module")
def runs(join_prefect, new_home, tmp_path_factory):
    """The second has another config, so it meets the first as the champion."""
    folder, home = tmp_path_factory.mktemp("folders"), new_home()
    source = write_seq2seq(folder / "source")
    (source / "encoder_model_quantized.onnx").touch()
    np.savez(folder / "data.npz", **prompts())
    results = []
    with join_prefect():
        for text in ("first", "second"):
            (source / "README.md").write_text(text)
            results.append(
                calibrant.quantize(source, folder / "data.npz", out=folder / "out", home=home, settings=SETTINGS)
            )
    return folder, home, results


def test_the_result_is_a_folder_of_quantized_files(runs):
    folder, _, (_, result) = runs
    written = contents(result.out)
    assert written.keys() == {ENCODER, MERGED, DECODER, WITH_PAST, "config.json", "README.md", RECEIPT}
    assert written["README.md"] == b"second"
    assert result.metrics["size_int8_bytes"] == len(written[ENCODER]) + len(written[MERGED])
    assert any("encoder_model_quantized.onnx" in note for note in result.notes)
    for name in (ENCODER, DECODER, WITH_PAST):
        onnx.checker.check_model(result.out / name, full_check=True)
        assert (result.out / name).stat().st_size < (folder / "source" / name).stat().st_size / 2


def test_it_is_one_run_and_one_version_that_is_compared_with_the_champion(runs):
    _, home, (first, result) = runs
    assert [run.info.run_id for run in mlflow_runs(home)][:2] == [first.mlflow_run_id, result.mlflow_run_id]
    assert (result.registration.version, result.registration.promoted) == (2, True)
    assert "on the same rows" in result.registration.message
    fetched = resolve("models:/seq2seq@champion", home)
    assert contents(result.out).items() <= contents(fetched).items()
    assert Model.load(fetched).flavors["onnx_folder"]["files"] == [ENCODER, MERGED]


def test_export_inspect_and_diff(runs, tmp_path, capsys):
    folder, home, (first, result) = runs
    export(first.mlflow_run_id, home, tmp_path / "first", allow_failed=False)
    assert compare(str(tmp_path / "first"), str(result.out), home)[1].files.changed == ("README.md",)
    assert compare("latest", str(result.out), home)[1].same
    with pytest.raises(InputError, match="Name another folder"):
        export("latest", home, folder / "source", allow_failed=False)

    show(compare(str(folder / "source"), "latest", home)[1])
    assert f"+ {WITH_PAST}: " in capsys.readouterr().out
    kind, facts = describe(str(folder / "source"), home)
    assert (kind, [model.path.name for model in facts.models]) == ("folder", [ENCODER, MERGED])
    show(facts)
    assert "encoder_model_quantized.onnx" in capsys.readouterr().out


def test_a_registered_folder_is_a_source(runs, join_prefect):
    folder, home, (_, result) = runs
    client = mlflow_of(home)
    logged = client.create_run(client.get_run(result.mlflow_run_id).info.experiment_id).info
    client.log_artifacts(logged.run_id, str(folder / "source"), "fp32")
    client.create_registered_model("fp32")
    client.create_model_version("fp32", f"{logged.artifact_uri}/fp32", logged.run_id)
    with join_prefect():
        again = calibrant.quantize("models:/fp32/1", folder / "data.npz", home=home, settings=SETTINGS)
    assert all(step.reused for step in again.steps)
    assert again.registration.version == 2
