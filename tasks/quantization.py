"""Steps from the float graph to the INT8 one."""

from calibrant.gate import coverage
from calibrant.quant.calibrate import statistics
from calibrant.quant.calibrate import step as collection
from calibrant.quant.emit import step as emission
from calibrant.quant.fit import step as fitting
from calibrant.quant.plan import step as planning
from calibrant.search import costs, sensitivity
from calibrant.search import step as choosing
from calibrant.tasks.step import Step

plan_layers = Step("plan", planning.plan_layers)
collect_statistics = Step("calibrate", collection.collect_statistics)
merge_statistics = Step("merge-statistics", statistics.merge_statistics)
fit_layers = Step("fit", fitting.fit_layers)
measure_costs = Step("costs", costs.measure_costs, local=True)
measure_sensitivity = Step("sensitivity", sensitivity.measure_sensitivity)
choose_precisions = Step("search", choosing.choose_precisions)
emit = Step("emit", emission.emit)
measure_coverage = Step("coverage", coverage.measure_coverage)
