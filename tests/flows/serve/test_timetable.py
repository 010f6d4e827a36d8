import pytest
from support.flow import calibrant, write_tiny_job

from calibrant.config.loading import load_job
from calibrant.errors import InputError
from calibrant.flows.serve.deployments import deployments_of
from calibrant.flows.serve.timetable import load_timetable


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"schedule": {"cron": "every day"}}, "cron line"),
        ({"schedule": {"cron": "0 3 * * *", "interval": "1h"}}, "not both"),
        ({"schedule": {"cron": "0 3 * * *", "timezone": "Mars/Base"}}, "IANA"),
        ({"schedule": {"interval": "0"}}, "schedule.interval"),
        ({"model": "https://ann:hunter2@host.test/m.onnx"}, "^https://host.test/m.onnx was given with a password"),
        ({"data": "s3://bucket/rows.parquet?key=hunter2"}, "^s3://bucket/rows.parquet was given with a password"),
        ({"name": "gc"}, "taken by garbage collection"),
        ({"model": "models:/tiny-int8@champion"}, "its own source"),
        ({"model": "models:/Net/3", "registry": {"name": "net"}}, "its own source"),
        ({"registry": {"name": "a/b"}}, "registry.name"),
        ({"registry": {"alias": "latest"}}, "reserves"),
    ],
)
def test_a_job_that_cannot_be_served_is_refused(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        deployments_of(load_timetable([write_tiny_job(tmp_path, **settings)], tmp_path / "home", None))


def test_two_jobs_of_one_name_are_refused_and_one_job_given_twice_is_served_once(tmp_path):
    first, second = (write_tiny_job(tmp_path / name) for name in "ab")
    assert len(load_timetable([first, first], tmp_path, None).jobs) == 1
    with pytest.raises(InputError, match="both named 'tiny'"):
        load_timetable([first, second], tmp_path, None)


def test_each_model_and_target_has_its_own_registered_name(tmp_path):
    job = load_job(write_tiny_job(tmp_path, model=["a.onnx", "b.onnx"], target=["ort-cpu", "tensorrt"], registry="net"))
    assert job.registered_name(job.model[1], "tensorrt") == "net-b-tensorrt"


def test_a_deployment_holds_paths_and_none_of_the_jobs_settings(tmp_path):
    job = write_tiny_job(tmp_path, schedule={"interval": "6h"})
    (deployment,) = deployments_of(load_timetable([job], tmp_path, None))
    assert deployment.parameters == {"job_file": str(job), "home": str(tmp_path)}
    assert deployment.schedules[0].schedule.interval.total_seconds() == 6 * 3600


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["trigger", "tiny"], "No Prefect server is up"),
        (["serve", "--keep-days", "3"], "--gc-cron"),
        (["serve", "--work-pool", "cpu"], "PREFECT_API_URL"),
        (["gc"], "not a Calibrant home"),
        (["verify"], "not a Calibrant home"),
    ],
)
def test_a_command_that_cannot_start_says_why_and_writes_nothing(tmp_path, arguments, cause):
    refused = calibrant(*arguments, "--home", tmp_path / "home")
    assert (refused.code, cause in refused.stderr, [*tmp_path.iterdir()]) == (2, True, [])
