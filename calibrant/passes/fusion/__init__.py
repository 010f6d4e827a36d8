"""Passes that make fewer, larger operators."""
