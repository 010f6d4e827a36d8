"""The Prefect and MLflow servers that Calibrant starts."""
