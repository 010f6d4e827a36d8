"""The judge, with every model run and timed in OpenVINO, the FP32 one too. It takes the judge's arguments."""

from pathlib import Path

import numpy as np
import openvino as ov

from suite.cases import Batch
from suite.judge import main


class Session:
    def __init__(self, path: Path) -> None:
        # The default is bfloat16 on some CPUs, which would add an error of its own.
        self._request = ov.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()

    def run(self, _: None, batch: Batch) -> tuple[np.ndarray, ...]:
        return self._request.infer(batch).to_tuple()


if __name__ == "__main__":
    main(Session)
