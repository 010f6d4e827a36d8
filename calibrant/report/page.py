"""Fills in the report's template. The page needs no other file, and no network."""

from collections import Counter

from jinja2 import Environment, PackageLoader, StrictUndefined

from calibrant.errors import printable
from calibrant.evaluate.accumulator import decibels
from calibrant.gate.accuracy import Accuracy
from calibrant.gate.depth import Depth
from calibrant.gate.speed import Timing
from calibrant.graph.memory.buffers import MemoryPlan
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import Precision
from calibrant.report import charts, drawing, figures, units
from calibrant.report.account import Account
from calibrant.report.headline import PHASES
from calibrant.results import Outcome
from calibrant.store.objects import Store


def render_report(store: Store, outcome: Outcome) -> str:
    """The page of a run that reached a verdict, passed or failed."""
    facts = outcome.mlflow_run_id, outcome.model, outcome.target, outcome.steps, outcome.notes
    return render_page(Account(store, *facts))


def render_page(run: Account) -> str:
    plan, choice = run.document(Plan, run.made.plan), run.choice
    # A checked candidate has neither.
    precisions = {layer.node: choice.precisions[layer.name] for layer in plan.layers} if plan and choice else {}
    template = _environment().get_template("report.html")
    return template.render(
        run=run,
        verdict=run.verdict,
        accuracy=run.document(Accuracy, run.made.accuracy),
        timing=run.document(Timing, run.made.speed),
        depth=run.document(Depth, run.made.depth),
        memory=[run.document(MemoryPlan, ref) for ref in (run.made.plan_memory_fp32, run.made.plan_memory_int8)],
        precisions={each: each.meaning for each in Precision},
        layer_counts=Counter(choice.precisions.values() if choice else ()),
        depth_chart=figures.depth_chart(run.layers),
        sensitivity_chart=figures.sensitivity_chart(run.layers),
        range_chart=figures.range_chart(run.scales),
        search_chart=figures.search_chart(choice.trials if choice else ()),
        graph=drawing.draw(run.graph(run.float_graphs[-1][1]).graph, precisions) if choice else None,
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("calibrant.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_control_codes,
    )
    environment.filters.update(
        size=units.size,
        sqnr=units.sqnr,
        figure=units.figure,
        signed_counts=units.signed_counts,
        decibels=decibels,
        format=format,
    )
    environment.globals.update(charts=charts, drawing=drawing, exact_db=figures.EXACT_DB, phases=PHASES)
    return environment


def _without_control_codes(value: object) -> object:
    """Markup, which the macros return, is a subclass and must stay one."""
    return printable(value) if type(value) is str and not value.isprintable() else value
