"""From statistics to an INT8 graph: plan, fit and emit."""
