"""Detectors: how their outputs are read as boxes, and how boxes are matched."""
