"""Immutable artifacts, named by their content, and the steps that made them."""
