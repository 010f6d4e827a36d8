"""One `calibrant serve` with its real servers, from its first run to its end. The tests share it, in order."""

import json
import os
import re
import subprocess
import sys
from itertools import pairwise

import httpx
import numpy as np
import onnx
import pytest
from support.browser import element, open_browser, wait_for_text
from support.flow import calibrant, command_line, tiny_model, tiny_samples, write_tiny_job
from support.judged import MARKUP, SHOWN
from support.serving import all_ended, eventually, mlflow_of, mlflow_runs, serve

from calibrant.results import Outcome
from calibrant.tracking.location import home_database
from calibrant.tracking.runs import describe_run

# The labels are the answers of the model with seed 0.
GOOD, WEAK, ALSO_WEAK = 0, 1, 2
NAME, PASSWORD = "tiny-int8", "hunter2-s3cret"


def put_model(folder, seed):
    onnx.save(tiny_model(seed), folder / "pending")
    (folder / "pending").replace(folder / "source.onnx")


def put_data(folder, name, samples):
    np.savez(folder / "pending.npz", **samples)
    (folder / "pending.npz").replace(folder / f"day-{name}.npz")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    write_tiny_job(folder, model="source.onnx", data="day-*.npz", schedule={"interval": "2s"})
    put_model(folder, WEAK)
    put_data(folder, 1, tiny_samples(labelled=True))
    nightly = {"cron": "30 2 1 1 *", "timezone": "Asia/Tokyo"}
    (folder / "rows.py").write_text(f"def rows():\n    raise OSError('no route to db://ann:{PASSWORD}@warehouse')")
    (folder / "nightly.yaml").write_text(
        json.dumps({"model": "model.onnx", "data": "rows.py:rows", "schedule": nightly})
    )
    return folder


@pytest.fixture(scope="module")
def service(new_home, folder):
    with serve(
        new_home(), folder / "tiny.yaml", folder / "nightly.yaml", "--gc-cron", "0 0 1 1 *", "--keep-runs", 0
    ) as up:
        yield up


def next_ending(service, text):
    """Waits for the first run that ends, from now on, with this text in its state."""
    known = {run["id"] for run in service.runs("tiny") if run["end_time"]}

    def found():
        new = [run for run in service.runs("tiny") if run["end_time"] and run["id"] not in known]
        states = [f"{run['state_name']}: {run['state']['message']}" for run in new]
        assert all(text in state or state.startswith("Unchanged") for state in states), states
        return next((run for run, state in zip(new, states, strict=True) if text in state), None)

    return eventually(found)


def champion(service):
    return int(mlflow_of(service.home).get_model_version_by_alias(NAME, "champion").version)


def versions(service):
    return len(mlflow_of(service.home).search_model_versions())


@pytest.fixture(scope="module")
def promoted(service, folder):
    """Takes the job through its life on a short interval, and gives the flow run that promoted the good model."""
    next_ending(service, f"Version 1 of {NAME} takes the alias champion")
    next_ending(service, "Unchanged")
    assert (versions(service), len(mlflow_runs(service.home))) == (1, 1)

    wider = tiny_samples(seed=1, labelled=True)
    put_data(folder, 2, wider | {"x": 2 * wider["x"]})
    next_ending(service, f"Version 2 of {NAME}")
    assert mlflow_runs(service.home)[-1].data.metrics["drift_max_clipped_share"] > 0.005

    put_model(folder, GOOD)
    run = next_ending(service, f"Version 3 of {NAME} takes the alias champion: its accuracy")
    put_model(folder, ALSO_WEAK)
    next_ending(service, f"Version 4 of {NAME} does not take the alias champion: its accuracy")

    write_tiny_job(folder, model="source.onnx", data="day-*.npz", gate={"max_kl": 1e-12})
    next_ending(service, "GateFailed: The gate failed")
    (deployment,) = (each for each in service.deployments() if each["name"] == "tiny")
    service.ask(f"deployments/{deployment['id']}/pause_deployment")
    return run


def test_a_served_job_promotes_a_good_model_and_holds_back_bad_ones(service, promoted):
    assert (champion(service), versions(service)) == (3, 4)
    assert [run.info.status for run in mlflow_runs(service.home)] == ["FINISHED"] * 4 + ["FAILED"]
    ended = [run for run in service.runs("tiny") if run["end_time"]]
    assert all(earlier["end_time"] <= later["start_time"] for earlier, later in pairwise(ended))
    assert "Traceback" not in service.log.read_text()


def test_a_failed_gate_is_a_warning_and_fails_its_task_and_its_stage_alone(service, promoted):
    run = next(run for run in service.runs("tiny") if run["state_name"] == "GateFailed")
    own = {"id": {"any_": [run["id"]]}}

    def states():
        found = {task["name"]: task["state_name"] for task in service.ask("task_runs/filter", flow_runs=own)}
        return found.get("publish") == "Completed" and "Running" not in found.values() and found

    found = eventually(states)
    assert {name for name, state in found.items() if state not in ("Completed", "Reused")} == {"verdict", "Gate"}
    assert found["calibrate"] == "Reused"
    log = service.ask("logs/filter", logs={"flow_run_id": own["id"], "level": {"ge_": 30, "le_": 30}})
    assert any(line["message"].startswith("The gate failed: logits") for line in log)


def test_trigger_gives_the_exit_code_of_the_run(service, promoted, folder):
    failed = calibrant("trigger", folder / "tiny.yaml", "--wait", "--home", service.home, "--json")
    assert (failed.code, failed.json["status"]) == (3, "failed")
    assert "Nothing has changed" in failed.json["error"]
    bad = calibrant("trigger", "nightly", "--wait", "--home", service.home)
    # What the user's code said may quote a row, so the server gets only its type.
    assert (bad.code, bad.stderr.endswith("rows.py:rows failed with OSError: ...\n")) == (2, True), bad
    unknown = calibrant("trigger", "weekly", "--home", service.home)
    assert (unknown.code, "tiny, nightly, gc" in unknown.stderr) == (2, True)


def test_the_champion_loads_by_its_alias_and_predicts_after_a_scheduled_gc(service, promoted, monkeypatch):
    import mlflow

    swept = calibrant("trigger", "gc", "--wait", "--home", service.home)
    assert (swept.code, "keeping 4" in swept.stdout) == (0, True), swept
    monkeypatch.setenv("MLFLOW_TRACKING_URI", home_database(service.home))
    samples = tiny_samples(seed=9, labelled=True)
    logits = mlflow.pyfunc.load_model(f"models:/{NAME}@champion").predict({"x": samples["x"]})["logits"]
    assert (logits.argmax(1) == samples["label"]).mean() > 0.9


def test_a_schedule_keeps_its_time_zone(service):
    (nightly,) = (each for each in service.deployments() if each["name"] == "nightly")
    runs = eventually(lambda: service.ask("flow_runs/filter", deployments={"id": {"any_": [nightly["id"]]}}))
    assert all("-12-31T17:30:00" in run["expected_start_time"] for run in runs if run["auto_scheduled"])
    upcoming = {"deployments": {"id": {"any_": [nightly["id"]]}}}
    eventually(lambda: all(run["name"].startswith("nightly 20") for run in service.ask("flow_runs/filter", **upcoming)))
    assert nightly["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"


def test_both_servers_need_the_secret_and_neither_answers_other_sites(service):
    prefect, mlflow = f"{service.addresses.prefect}/api/flows/filter", f"{service.addresses.mlflow}/version"
    with httpx.Client(trust_env=False, timeout=120) as client:
        assert client.post(prefect).status_code == client.post(prefect, auth=("calibrant", "x")).status_code == 401
        assert client.get(mlflow).status_code == 401
        client.auth = tuple(service.secret.split(":"))
        assert client.post(prefect).status_code == client.get(mlflow).status_code == 200
        for header in ({"Origin": "http://site.test"}, {"Host": "site.test"}, {"Sec-Fetch-Site": "cross-site"}):
            assert client.post(prefect, headers=header).status_code == 403
            assert client.get(mlflow, headers=header).status_code == 403
        assert client.get(f"{service.addresses.mlflow}/ajax-api/3.0/mlflow/assistant/config").status_code == 404
    assert (service.home / "prefect" / "secret").stat().st_mode & 0o077 == 0
    family = [service.process, *service.process.children()]
    listening = {each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"}
    assert listening == {"127.0.0.1"}


def test_run_uses_the_served_server_which_notices_when_it_is_killed(service, folder):
    def runs():
        return service.ask("flow_runs/filter", flows={"name": {"any_": ["calibrant"]}})

    endless = ["--set", "gate.timing.seconds=60", "--precision", "weights"]
    command = command_line(
        "run", folder / "model.onnx", "--data", folder / "data.npz", *endless, "--home", service.home
    )
    with subprocess.Popen(command) as process:
        eventually(runs)
        process.kill()
    eventually(lambda: runs()[0]["state_type"] == "CRASHED")


def test_a_second_serve_is_refused(service):
    second = calibrant("serve", "--home", service.home)
    assert (second.code, "already served" in second.stderr) == (2, True)


def test_a_browser_gets_from_the_prefect_run_to_the_report_in_mlflow(service, promoted, tmp_path):
    tasks = service.ask("task_runs/filter", flow_runs={"id": {"any_": [promoted["id"]]}})
    names = {task["id"]: task["name"] for task in tasks}
    edges = {(names[edge["id"]], task["name"]) for task in tasks for edge in task["task_inputs"].get("wait_for", [])}
    assert len(set(names.values())) == len(names)
    assert {("search", "emit"), ("calibrate-serving", "drift"), ("Gate", "publish"), ("publish", "register")} <= edges

    with open_browser() as browser:
        browser.get(mlflow_runs(service.home)[2].data.tags["prefect.flow_run_url"])
        element(browser, "input[type=password]").send_keys(service.secret + "\n")
        wait_for_text(browser, f"{len(tasks)} Task runs")
        element(browser, "canvas")
        wait_for_text(browser, "x the size")
        assert re.search(r"tiny [\d-]+ [\d:]+ · Passed", element(browser, "body").text)
        browser.save_screenshot(tmp_path / "prefect.png")
        for state, text in (("GateFailed", "· The gate failed: logits"), ("Unchanged", "calibrant trigger --force")):
            run = next(run for run in service.runs("tiny") if run["state_name"] == state)
            browser.get(f"{service.addresses.prefect}/runs/flow-run/{run['id']}")
            wait_for_text(browser, text)
        link = element(browser, f"a[href^='{service.addresses.mlflow}']").get_attribute("href")
        assert mlflow_runs(service.home)[0].info.run_id in link
        (summary,) = service.ask("artifacts/filter", flow_runs={"id": {"any_": [promoted["id"]]}})
        browser.get(f"{service.addresses.prefect}/artifacts/artifact/{summary['id']}")
        wait_for_text(browser, f"Version 3 of {NAME} takes the alias champion")
        browser.save_screenshot(tmp_path / "summary.png")
        page = element(browser, f"a[href^='{service.addresses.mlflow}']").get_attribute("href")
        # As if typed into the browser's own dialog, which Selenium cannot reach.
        browser.get(f"{service.addresses.mlflow}/version".replace("://", f"://{service.secret}@"))
        browser.get(f"{page}/artifacts/report.html")
        frame = element(browser, "iframe")
        browser.switch_to.frame(frame)
        wait_for_text(browser, "Drift: the scales of version")
        assert element(browser, "h1").text.startswith("Passed")
        browser.save_screenshot(tmp_path / "report.png")


def test_mlflow_shows_what_ran_why_it_failed_and_where_the_model_is(service, promoted):
    *_, best, _, failed = mlflow_runs(service.home)[:5]
    client, address = mlflow_of(service.home), service.addresses.mlflow

    def link(title):
        return element(browser, f"a[href*='{title}']").get_attribute("href")

    with open_browser() as browser:
        browser.get(f"{address}/version".replace("://", f"://{service.secret}@"))
        browser.get(address)
        wait_for_text(browser, f"tiny {failed.info.run_id[:6]} failed: kl")
        browser.get(link(failed.info.run_id))
        wait_for_text(browser, "Failed the gate · Report · Prefect run\nlogits: KL divergence")
        assert element(browser, "a[href$='report.html']").location["y"] < 300

        browser.get(page := browser.current_url.replace(failed.info.run_id, best.info.run_id))
        wait_for_text(browser, "Passed · Report · Model · Download · Version · Prefect run\nSQNR")
        wait_for_text(browser, "schedule")
        file = httpx.get(link("model.onnx"), auth=tuple(service.secret.split(":")), timeout=120, trust_env=False)
        assert len(file.content) == best.data.metrics["size_int8_bytes"]
        browser.get(link("/models/m-").removesuffix("/artifacts"))
        wait_for_text(browser, "About this logged model")
        wait_for_text(browser, "v3")
        browser.get(f"{address}/#/models/{NAME}")
        wait_for_text(browser, f"{best.data.metrics['sqnr_db']:.1f} dB")

        name = f"{MARKUP} [a](b) *c* www.d.test @e"
        outcome = Outcome(status="error", error=name, model=name, target="ort-cpu", tracking_uri="")
        describe_run(client, None, run_id=best.info.run_id, outcome=outcome)
        browser.get(page)
        browser.refresh()
        wait_for_text(browser, f"\n{SHOWN} [a](b) *c* www.d.test @e\n")
        assert not browser.find_elements("css selector", "img[src=x], a[href*='d.test'], a[href$='/e']")


def test_a_process_worker_runs_a_job_from_a_work_pool(service, home, tmp_path):
    environment = os.environ | {
        "PREFECT_HOME": str(tmp_path),
        "PREFECT_API_URL": f"{service.addresses.prefect}/api",
        "PREFECT_API_AUTH_STRING": service.secret,
    }
    job = write_tiny_job(tmp_path / "job", name="pooled", home=home)
    service.ask("work_pools/", name="cpu", type="process")
    assert calibrant("serve", job, "--work-pool", "cpu", env=environment).code == 0
    assert calibrant("trigger", "pooled", env=environment).code == 0
    worker = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "cpu", "--run-once"]
    subprocess.run(worker, env=environment, cwd=tmp_path, check=True, timeout=600)
    assert [run["state_name"] for run in service.runs("pooled")] == ["Completed"]
    assert mlflow_of(home).get_model_version_by_alias("pooled-int8", "champion")


def test_serve_killed_in_a_run_leaves_nothing_behind_and_starts_again(service, promoted, folder):
    before = {each["id"] for each in service.deployments()}
    write_tiny_job(folder, model="source.onnx", data="day-*.npz")
    calibrant("trigger", "tiny", "--force", "--home", service.home)
    eventually(lambda: mlflow_runs(service.home)[-1].info.status == "RUNNING")
    family = service.process.children(recursive=True)
    service.process.kill()
    eventually(lambda: all_ended(family), 60)
    assert "RUNNING" not in {run.info.status for run in mlflow_runs(service.home)}

    with serve(service.home, folder / "tiny.yaml") as again:
        assert {each["id"] for each in again.deployments()} == before
        assert {each["name"] for each in again.deployments() if not (each["paused"] or each["work_pool_name"])} == {
            "tiny"
        }
        assert "RUNNING" not in {run["state_type"] for run in again.runs("tiny")}
        assert calibrant("trigger", "tiny", "--wait", "--home", again.home).code == 0
        family = again.process.children(recursive=True)
    assert (again.process.returncode, all_ended(family), champion(again)) == (0, True, 3)
    assert [path for path in again.home.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()] == []
