"""A process for which file permissions hold, even where the tests run as root."""

import os
import subprocess
import sys


def without_root(script, *arguments):
    dropped = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    return subprocess.run([*dropped, sys.executable, "-P", "-c", script, *arguments], capture_output=True, text=True)
