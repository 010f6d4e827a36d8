"""What `inspect` and `diff` print."""

from collections.abc import Iterable
from functools import singledispatch

from calibrant.cli.printing import say, table
from calibrant.evaluate.accumulator import decibels
from calibrant.graph.signature import Port
from calibrant.inspection.artifacts import ArtifactFacts
from calibrant.inspection.folders import FolderDiff, FolderFacts
from calibrant.inspection.graph_diff import GraphDiff
from calibrant.inspection.models import ModelFacts
from calibrant.inspection.runs import RunDiff, RunFacts, RunLine, RunList
from calibrant.report.units import figure, signed_counts, size

DIGITS_SHOWN = 12
CHANGES_SHOWN = 20


@singledispatch
def show(facts: object) -> None:
    raise TypeError(type(facts))


@show.register
def _show_model(model: ModelFacts) -> None:
    say(_model_line(model))
    table("Inputs", map(_port, model.inputs))
    table("Outputs", map(_port, model.outputs))
    table("Operators", model.operators.items())
    table("Weights", ((dtype, size(count)) for dtype, count in model.weight_bytes.items()))
    _lines("Data for --data", model.data)


@show.register
def _show_folder(folder: FolderFacts) -> None:
    for model in folder.models:
        show(model)
        say("")
    _lines("Written from the merged decoder", folder.branches)
    _lines("Copied", folder.companions)
    table("Passed over", _some([("", name) for name in folder.passed_over]))


@show.register
def _show_folder_diff(diff: FolderDiff) -> None:
    for name, graphs in diff.graphs.items():
        if not graphs.same:
            first, second = (side.model_copy(update={"path": name}) for side in (graphs.first, graphs.second))
            show(graphs.model_copy(update={"first": first, "second": second}))
            say("")
    kinds = {"-": diff.files.removed, "+": diff.files.added, "~": diff.files.changed}
    table("Files", ((sign, name) for sign, names in kinds.items() for name in names))
    if diff.same:
        say("The folders are the same.")


@show.register
def _show_runs(listed: RunList) -> None:
    table("Runs, oldest first", map(_run_line, listed.runs))
    if not listed.runs:
        say("This home has no runs.")


@show.register
def _show_run(run: RunFacts) -> None:
    say("  ".join(_run_line(run)))
    steps = (
        (use.name, use.artifact[:DIGITS_SHOWN], "reused" if use.reused else f"{use.seconds:.2f} s") for use in run.steps
    )
    table("Steps", steps)
    table(
        "Scales",
        (
            (
                each.variable,
                *map(figure, (each.seen_low, each.seen_high, each.clip_low, each.clip_high, each.scale)),
                each.zero_point,
                "yes" if each.per_channel else "no",
            )
            for each in run.scales
        ),
        ("variable", "seen from", "to", "clipped at", "and", "scale", "zero point", "per channel"),
    )
    table(
        "Layers",
        (
            (
                *(layer.name, layer.op, layer.precision, f"{layer.weights:,}"),
                f"{-decibels(layer.sensitivity):.1f}" if layer.sensitivity else "",
                *(figure(layer.sqnr_db), layer.why),
            )
            for layer in run.layers
        ),
        ("layer", "operator", "precision", "weights", "sensitivity dB", "SQNR dB", "reason"),
    )
    table("The gate", ((check.mark, check.message) for check in run.checks))
    _lines("Rows that changed most", run.changed_places)
    _lines("Notes", run.notes)
    _lines("What to try", run.advice)


@show.register
def _show_artifact(artifact: ArtifactFacts) -> None:
    if artifact.graph:
        show(artifact.graph.model_copy(update={"data": ()}))
    else:
        say(f"{artifact.path}{'' if artifact.intact else ': damaged or gone. Run its job again to rebuild it.'}")
    lineage = (
        (each.step, each.artifact[:DIGITS_SHOWN], " ".join(parent[:DIGITS_SHOWN] for parent in each.parents))
        for each in artifact.lineage
    )
    table("Lineage", lineage, ("step", "made", "from"))
    _lines("Used by the runs", artifact.runs)


@show.register
def _show_graph_diff(diff: GraphDiff) -> None:
    say(f"- {_model_line(diff.first)}\n+ {_model_line(diff.second)}")
    _lines("Operators", filter(None, [signed_counts(diff.operators)]))
    for title, changes in (("Inputs and outputs", diff.ports), ("Nodes", diff.nodes), ("Weights", diff.weights)):
        kinds = {"-": changes.removed, "+": changes.added, "~": changes.changed}
        counts = f"{len(changes.removed)} removed, {len(changes.added)} added, {len(changes.changed)} changed"
        table(f"{title}: {counts}", (row for sign, names in kinds.items() for row in _some([(sign, n) for n in names])))
    if diff.same:
        say("\nThe graphs are the same.")


@show.register
def _show_run_diff(diff: RunDiff) -> None:
    say(f"- {'  '.join(_run_line(diff.first))}\n+ {'  '.join(_run_line(diff.second))}")
    _lines("Inputs whose content differs", diff.inputs)
    table("Settings", ((name, *map(str, pair)) for name, pair in diff.settings.items()))
    _lines("Steps whose results differ", filter(None, [", ".join(diff.steps)]))
    table("Metrics", ((name, *map(figure, pair)) for name, pair in diff.metrics.items()))
    table("Precisions", ((name, *pair) for name, pair in diff.precisions.items()))
    table("Scales", _some([(name, *map(figure, pair)) for name, pair in diff.scales.items()]))
    if diff.same:
        say("\nBoth runs made the same model.")


def _lines(title: str, lines: Iterable[str]) -> None:
    table(title, ([line] for line in lines))


def _some(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    more = len(rows) - CHANGES_SHOWN
    return rows if more <= 0 else [*rows[:CHANGES_SHOWN], ("", f"and {more} more: --json lists all")]


def _port(port: Port) -> tuple[str, str, str]:
    axes = ", ".join("?" if axis is None else str(axis) for axis in port.shape or ())
    return port.name, port.dtype, "any shape" if port.shape is None else f"[{axes}]"


def _model_line(model: ModelFacts) -> str:
    return f"{model.path}: {size(model.size_bytes)}, opset {model.opset}, {model.nodes:,} nodes"


def _run_line(run: RunLine) -> tuple[str, ...]:
    return run.id, f"{run.created.astimezone():%Y-%m-%d %H:%M}", run.verdict, run.job, run.target, run.model
