"""Passes that give each thing one spelling."""
