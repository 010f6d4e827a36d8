import pytest
from prefect.flows import load_flow_from_entrypoint

# As commit e112dd1 stored them in Prefect, where a work pool's worker reads them whatever is installed.
STORED = [
    ("calibrant.flows.scheduled.job_flow", "calibrant-job", {"job_file": "/job.yaml", "home": "/home", "force": True}),
    ("calibrant.flows.scheduled.gc_flow", "calibrant-gc", {"home": "/home", "keep_days": 30.0, "keep_runs": 10}),
]


@pytest.mark.parametrize(("entrypoint", "name", "parameters"), STORED)
def test_a_stored_deployment_finds_its_flow(entrypoint, name, parameters):
    flow = load_flow_from_entrypoint(entrypoint)
    assert flow.name == name
    assert flow.validate_parameters(parameters) == parameters
