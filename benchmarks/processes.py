"""Runs one command, and measures its time and the peak memory of the largest process under it."""

import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import psutil

HERE = Path(__file__).resolve().parent
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: str
    stderr: str
    seconds: float
    peak_gb: float

    @property
    def last_words(self) -> str:
        return (self.stderr.strip() or f"exit code {self.code}").splitlines()[-1][:200]


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), cwd=HERE, stdout=subprocess.PIPE, text=True, check=True).stdout


def measured(*command: object) -> Finished:
    """Linux charges a child with its parent's peak as well, so the caller must stay small."""
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr, ThreadPoolExecutor(1) as pool:
        start, peak_kb = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), cwd=HERE, stdout=stdout, stderr=stderr)
        ending = pool.submit(os.wait4, process.pid, 0)
        # wait4 misses a descendant that nobody waits for, such as a server.
        while not wait([ending], POLL_SECONDS).done:
            peak_kb = max([peak_kb, *_peaks_under(process.pid)])
        seconds, (_, status, usage) = time.perf_counter() - start, ending.result()
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        peak_gb = max(peak_kb, usage.ru_maxrss) * 1024 / 1e9
        return Finished(process.returncode, stdout.read(), stderr.read(), round(seconds, 1), round(peak_gb, 3))


def _peaks_under(pid: int) -> list[int]:
    peaks: list[int] = []
    with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        for child in psutil.Process(pid).children(recursive=True):
            peaks += map(int, re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()))
    return peaks
