"""`calibrant plan`."""

import json

from calibrant.cli import job_options as option
from calibrant.cli.options import Home, Json


def plan(
    source: option.Source,
    data: option.Data = None,
    evaluation: option.Eval = None,
    label: option.Label = None,
    metric: option.Metric = None,
    target: option.Targets = None,
    precision: option.Precision = None,
    max_size: option.MaxSize = None,
    out: option.Out = None,
    home: Home = None,
    assignments: option.Assignments = None,
    as_json: Json = False,
) -> None:
    """Show a run's settings and steps, and run nothing.

    What it prints is itself a job file.
    """
    named = {"data": data, "eval": evaluation, "label": label, "metric": metric, "target": target}
    job = option.job_from(source, assignments, **named, precision=precision, max_size=max_size, out=out, home=home)

    import yaml

    from calibrant.flows.dry_run import step_names

    settings, names = job.model_dump(mode="json"), step_names(job)
    if as_json:
        steps = [{"name": name} for name in names[job.target[0]]]
        print(json.dumps({"status": "planned", "config": settings, "steps": steps}))
        return
    print(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    for each, listed in names.items():
        print(f"# Steps for {each}, in order:" if len(names) > 1 else "# Steps, in order:")
        print(*(f"# {number:3}. {name}" for number, name in enumerate(listed, 1)), sep="\n")
