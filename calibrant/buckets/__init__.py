"""Models, data and results at `s3://`, `gs://` and `az://` addresses."""
