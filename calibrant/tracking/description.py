"""The Markdown at the top of a run's page. Its links are relative, so they hold on any port and through a tunnel."""

from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import quote

from calibrant.errors import printable
from calibrant.report.headline import headline
from calibrant.report.markdown import as_text
from calibrant.results import Outcome

if TYPE_CHECKING:
    from mlflow.entities import Run

DESCRIPTION_TAG = "mlflow.note.content"
ABOUT_STEPS = "The graphs in `steps/` lack their large weights: they are for Netron, and do not run."
VERDICTS = {
    "running": "No verdict yet",
    "passed": "Passed",
    "failed": "Failed the gate",
    "error": "Stopped by an error",
}
MOST_FAILURES = 3
LONGEST_LINE = 400
# MLflow cuts a tag at 8,000 characters.
LONGEST_DESCRIPTION = 7900


def description(run: "Run", outcome: Outcome) -> str:
    text = ""
    for paragraph in _paragraphs(run, outcome):
        if paragraph and len(text + paragraph) < LONGEST_DESCRIPTION:
            text += f"{paragraph}\n\n"
    return text.rstrip()


def _paragraphs(run: "Run", outcome: Outcome) -> Iterator[str]:
    settings = run.data.params
    candidate = f"{_text(settings['candidate'])}, checked against " if settings["candidate"] != "null" else ""
    yield f"**{VERDICTS[outcome.status]}:** {candidate}{_text(outcome.model)} for {_text(outcome.target)}"
    failures = [check.message for check in outcome.checks if check.is_failure] or [*filter(None, [outcome.error])]
    if len(failures) > MOST_FAILURES:
        failures[MOST_FAILURES:] = [f"and {len(failures) - MOST_FAILURES} more in the report"]
    yield " · ".join(f"[{title}]({address})" for title, address in _links(run, outcome))
    yield "\n".join(f"- {_text(failure)}" for failure in failures)
    if outcome.checks:
        yield " · ".join(f"{title} **{figure}**" for title, figure in headline(outcome.metrics).items())
    if outcome.passed and settings["out"] != "null":
        yield f"**File:** {_text(str(outcome.out)) if outcome.out else 'not written'}"
    if outcome.registration:
        yield f"**Registry:** {_text(outcome.registration.message)}"
    yield from (f"**Try:** {_text(advice)}" for advice in outcome.advice[:1])


def _links(run: "Run", outcome: Outcome) -> Iterator[tuple[str, str]]:
    experiment = f"#/experiments/{run.info.experiment_id}"
    if outcome.checks:
        yield "Report", f"{experiment}/runs/{run.info.run_id}/artifacts/report.html"
    if outcome.model_uri:
        model_id = outcome.model_uri.removeprefix("models:/")
        yield "Model", f"{experiment}/models/{model_id}/artifacts"
        if model_file := run.data.tags.get("calibrant.model_file"):
            files = f"ajax-api/2.0/mlflow/logged-models/{model_id}/artifacts/files"
            yield "Download", f"{files}?artifact_file_path={model_file}"
    if registration := outcome.registration:
        yield "Version", f"#/models/{quote(registration.name, safe='')}/versions/{registration.version}"
    if address := run.data.tags.get("prefect.flow_run_url"):
        yield "Prefect run", quote(address, safe=":/%")


def _text(text: str) -> str:
    return as_text(printable(text if len(text) <= LONGEST_LINE else f"{text[:LONGEST_LINE]}…"))
