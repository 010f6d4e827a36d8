"""The cases, the peers and the judge. Nothing here imports Calibrant."""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", NNCF_CI="1", CI="true")
