"""Passes on the order of axes and of nodes."""
