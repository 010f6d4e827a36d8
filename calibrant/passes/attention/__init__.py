"""Passes that know attention."""
