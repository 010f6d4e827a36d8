"""The Prefect and MLflow servers that Calibrant starts, and how runs find them."""
