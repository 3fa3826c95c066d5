"""The kernels hold vector instructions, and stay right where the processor has AVX2 alone."""

import json
import os
import platform
import re
import subprocess
import sys

import pytest
from llvmlite.binding import get_host_cpu_features

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")

SCRIPT = """
import json, sys
import llvmlite.binding as llvm, numpy as np
from scipy import sparse
import gradrace
from gradrace.kernels import call, machine

if sys.argv[1] == "avx2":
    features = machine._features()
    wide = [name for name in features if name.startswith(("avx512", "avx10", "evex"))]
    features.update(dict.fromkeys(wide, False))
    llvm.get_host_cpu_name = lambda: "haswell"
source, code = call._source, {}

def recorded(name, kernel, *rest):
    text, called = source(name, kernel, *rest)
    own = f"{kernel.__module__.split('.')[-1]}.{kernel.__name__}"
    for part in (text, *(each.source() for each in called)):
        module = llvm.parse_assembly(part)
        code[own] = code.get(own, "") + machine._target_machine().emit_assembly(module)
    return text, called

call._source = recorded
rng = np.random.default_rng(0)
x = rng.normal(size=(200, 40)) * (rng.random((200, 40)) < 0.3)
y = x[:, 0] + x[:, 1] > 0
options = {"optimizer": "adam", "lr": np.geomspace(1e-3, 1e-2, 16), "steps": 40}
races = [
    gradrace.race("rosenbrock", **options),
    gradrace.race((x, y), **options),
    gradrace.race((sparse.csr_array(x), y), **options),
    gradrace.race((x, y), hidden=70, **options),
    gradrace.race((x, y), hidden=(19, 45), **options | {"optimizer": "muon", "steps": 9}),
]
losses = [run.loss for race in races for run in race.runs]
curved = rng.normal(size=(600, 3))
r2 = gradrace.fit((curved, curved[:, 0] * curved[:, 1]), model="best", budget=1).score["r2"]
json.dump({"losses": losses, "code": code, "r2": r2, "bytes": machine.vector_bytes()},
    sys.stdout)
"""
HOT = [
    "update.update",
    "linear.batch_gradient",
    "sparse.batch_gradient",
    "idle.catch_up",
    "network.batch_gradient",
]


def compiled_for(processor, folder):
    environment = {
        **os.environ,
        "GRADRACE_CACHE_DIR": str(folder / processor),
        "GRADRACE_THREADS": "1",
    }
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, processor], capture_output=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_on_this_processor_and_with_avx2_alone(tmp_path):
    own, narrow = (compiled_for(processor, tmp_path) for processor in ("own", "avx2"))
    if not get_host_cpu_features().get("avx"):
        pytest.skip("this processor has no AVX")
    assert narrow["losses"] == pytest.approx(own["losses"], rel=1e-10)
    assert min(own["r2"], narrow["r2"]) > 0.9
    assert narrow["bytes"] == 32 and not any("zmm" in text for text in narrow["code"].values())
    for result in (own, narrow):
        register = {32: "ymm", 64: "zmm"}[result["bytes"]]
        for name in [*HOT, next(name for name in result["code"] if name.startswith("formula."))]:
            assert re.search(rf"v(mul|fmadd\w+)pd\s.*%{register}", result["code"][name]), name
