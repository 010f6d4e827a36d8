"""From columns to the feeds that a model takes."""
