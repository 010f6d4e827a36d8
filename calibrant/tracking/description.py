"""The Markdown at the top of a run's page. Its links are relative, so they hold on any port and through a tunnel."""

from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import quote

from calibrant.errors import printable
from calibrant.report.headline import headline
from calibrant.report.markdown import as_text
from calibrant.results import Outcome, deciding

if TYPE_CHECKING:
    from mlflow.entities import Run

DESCRIPTION_TAG = "mlflow.note.content"
VERDICTS = {
    "running": "No verdict yet",
    "passed": "Passed",
    "failed": "Failed the gate",
    "error": "Stopped by an error",
}
LONGEST_LINE = 400
# MLflow cuts a tag at 8,000 characters.
LONGEST_DESCRIPTION = 7900


def description(run: Run, outcome: Outcome) -> str:
    """The page shows about four lines until it is asked for more, so they are set close and what decides is first."""
    text = ""
    for line in _lines(run, outcome):
        if len(text + line) < LONGEST_DESCRIPTION:
            text += f"{line}  \n"
    return text.rstrip()


def way_to_model(run: Run, outcome: Outcome) -> str:
    """For the tab of a run's files, which lists no model. It has no user's text, in which that tab would find links."""
    return (
        f"The model that runs is here: {_joined(_model_links(run, outcome))}\n\n"
        "The graphs in `steps/` lack their large weights. They are for Netron, and do not run."
    )


def _lines(run: Run, outcome: Outcome) -> Iterator[str]:
    settings, checks = run.data.params, deciding(outcome.checks)
    failures = [check.message for check in checks if check.is_failure] or [*filter(None, [outcome.error])]
    yield f"**{VERDICTS[outcome.status]}** · {_joined(_links(run, outcome))}".removesuffix(" · ")
    yield from map(_text, failures[:1])
    if outcome.checks:
        yield " · ".join(f"{title} **{figure}**" for title, figure in headline(outcome.metrics).items())
    if outcome.passed and settings["out"] != "null":
        yield f"**File:** {_text(str(outcome.out)) if outcome.out else 'not written'}"
    if settings["candidate"] != "null":
        yield f"**Checked:** {_text(settings['candidate'])}"
    yield f"**Source:** {_text(outcome.model)} for {_text(outcome.target)}"
    remarks = {
        "Also failed": failures[1:],
        "Warning": [check.message for check in checks if check.mark == "warn"],
        "Registry": [outcome.registration.message] if outcome.registration else [],
        "Try": list(outcome.advice),
    }
    yield from (f"**{title}:** {_text(text)}" for title, texts in remarks.items() for text in texts)


def _links(run: Run, outcome: Outcome) -> Iterator[tuple[str, str]]:
    if outcome.checks:
        yield "Report", f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts/report.html"
    yield from _model_links(run, outcome)
    if registration := outcome.registration:
        yield "Version", f"#/models/{quote(registration.name, safe='')}/versions/{registration.version}"
    if address := run.data.tags.get("prefect.flow_run_url"):
        yield "Prefect run", quote(address, safe=":/%")


def _model_links(run: Run, outcome: Outcome) -> Iterator[tuple[str, str]]:
    if model_id := (outcome.model_uri or "").removeprefix("models:/"):
        yield "Model", f"#/experiments/{run.info.experiment_id}/models/{model_id}/artifacts"
        if file := run.data.tags.get("calibrant.model_file"):
            yield "Download", f"ajax-api/2.0/mlflow/logged-models/{model_id}/artifacts/files?artifact_file_path={file}"


def _joined(links: Iterator[tuple[str, str]]) -> str:
    return " · ".join(f"[{title}]({address})" for title, address in links)


def _text(text: str) -> str:
    return as_text(printable(text if len(text) <= LONGEST_LINE else f"{text[:LONGEST_LINE]}…"))
