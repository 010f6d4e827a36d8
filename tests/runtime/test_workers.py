import os
import subprocess
import sys

import pytest
from support.datasets import store_dataset
from support.engine import Engine, graph_of, normal

COUNTS = """
from calibrant.runtime import machine, ort, workers
print(machine.cores(), workers.WORKERS * workers.THREADS_EACH, ort.session_options().intra_op_num_threads)
"""
SHARD = """
import os, sys
os.cpu_count = lambda: int(sys.argv[1])
os.sched_getaffinity = lambda _: range(os.cpu_count())
from pathlib import Path
from calibrant.config.quantization import CalibrationOptions
from calibrant.quant.calibrate.step import collect_statistics
from calibrant.store.objects import Store
home, graph, plan, rows = sys.argv[2:]
options = CalibrationOptions(memory_limit_mb=1)
print(collect_statistics(Store(Path(home)), graph=graph, plan=plan, rows=rows, options=options, shard=(0, 2)))
"""


def printed(script, *arguments):
    return subprocess.check_output([sys.executable, "-P", "-c", script, *map(str, arguments)], text=True).strip()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="needs cores to take away")
def test_a_process_that_is_held_to_one_core_uses_one_thread():
    assert printed(f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]){COUNTS}") == "1 1 1"


def test_a_shard_has_the_same_rows_on_any_number_of_cores(store):
    engine = Engine(store, graph_of((4, 48, 48), "y = Conv(x, w)", w=(4, 4, 1, 1)), normal(21, 4, 48, 48))
    rows = store_dataset(store, engine.graph, engine.data)
    assert len({printed(SHARD, cores, store.home, engine.graph, engine.plan, rows) for cores in (1, 4)}) == 1
