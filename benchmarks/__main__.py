"""`python -m benchmarks [NAME...]`. Run it with nothing else busy on the machine."""

import subprocess
import sys

NAMES = (
    "dense",
    "settings",
    "steps",
    "sparse",
    "networks",
    "network_steps",
    "best",
    "recipes",
    "faults",
    "curves",
    "curve_groups",
    "minimizing",
    "interfaces",
    "commands",
    "reports",
    "fitting",
    "penalties",
    "scale",
    "pytorch",
    "modern",
)

# Each in a process of its own, so that one library's threads and memory do not touch the next.
for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"unknown benchmark {name}. Choose from: {', '.join(NAMES)}")
    subprocess.run(
        [sys.executable, "-c", f"from benchmarks.{name} import main; main()"], check=True
    )
