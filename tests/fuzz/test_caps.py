import subprocess
import sys
from pathlib import Path


def test_the_costliest_input_of_each_parser_is_refused_within_caps_on_memory_and_cpu():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("hostile.py")], capture_output=True, text=True
    )
    assert done.returncode == 0, f"at {done.stdout.splitlines()[-1:]}: {done.stderr[-2000:]}"
