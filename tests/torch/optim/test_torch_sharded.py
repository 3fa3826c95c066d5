"""Under DTensor, FSDP and DDP, each optimizer matches the unsharded run or is refused by name."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(
    not (torch.distributed.is_available() and sys.platform in ("linux", "darwin")),
    reason="needs gloo on a loopback interface",
)
def test_two_processes(tmp_path):
    """One pair of processes runs every case, since starting them takes most of the time."""
    script = Path(__file__).with_name("sharded_cases.py")
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    pair = [subprocess.Popen([sys.executable, script, rank, tmp_path], env=env) for rank in "01"]
    try:
        assert [process.wait(timeout=140) for process in pair] == [0, 0]
    finally:
        for process in pair:
            process.kill()
            process.wait()
    for rank in "01":
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert not errors, "\n".join(f"{case}\n{error}" for case, error in errors.items())
