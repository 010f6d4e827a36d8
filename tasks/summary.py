"""How a run ended, for Prefect's UI."""

import re
from typing import cast
from uuid import UUID

from prefect import get_client
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.actions import ArtifactUpdate

from calibrant.errors import printable
from calibrant.report.markdown import as_text
from calibrant.results import Outcome, deciding
from calibrant.tasks.job_run import JobRun


def headline(outcome: Outcome) -> str:
    """Of a model that passed."""
    size, speed = outcome.metrics["size_ratio"], outcome.metrics["speedup"]
    verdict = f"{outcome.verdict.capitalize()}: {size:.2f}x the size and {speed:.2f}x the speed on {outcome.target}."
    return printable(" ".join([verdict, *_places(outcome)]))


def summarize(run: JobRun) -> UUID | None:
    key = re.sub(r"[^a-z0-9]+", "-", f"summary {run.job.name}".lower()).strip("-")
    return cast(UUID, create_markdown_artifact(_page(run), key)) if run.outcomes else None


def update_summary(run: JobRun, summary: UUID) -> None:
    with get_client(sync_client=True) as client:
        client.update_artifact(summary, ArtifactUpdate(data=_page(run)))


def _page(run: JobRun) -> str:
    return "\n\n".join(map(_markdown, run.result().outcomes))


def _places(outcome: Outcome) -> list[str]:
    places = [f"The model is at {place}."] if (place := outcome.out or outcome.model_uri) else []
    return places + ([outcome.registration.message] if outcome.registration else [])


def _markdown(outcome: Outcome) -> str:
    blocks = [f"## {outcome.verdict.capitalize()}", f"{as_text(outcome.model)} for {outcome.target}"]
    blocks += map(as_text, _places(outcome))
    if outcome.run_url:
        blocks.append(f"[Open the MLflow run {outcome.mlflow_run_id}]({outcome.run_url})")
    if rows := [f"| {check.mark} | {as_text(check.message)} |" for check in deciding(outcome.checks)]:
        blocks.append("\n".join(["| Check | Result |", "|---|---|", *rows]))
    remarks = (*outcome.advice, *outcome.notes) if outcome.checks else (outcome.error or "",)
    return "\n\n".join([*blocks, "\n".join(f"- {as_text(remark)}" for remark in remarks)])
