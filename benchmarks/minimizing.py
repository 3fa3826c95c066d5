"""How often `minimize` calls a function and its gradient, beside SciPy's L-BFGS-B."""

import warnings
from unittest.mock import Mock

import scipy.optimize

import gradrace
from benchmarks.minimize_tasks import KEPT_OUT, TUNED


def calls(minimize, task, **more):
    watched = {key: Mock(side_effect=task[key]) for key in ("fun", "jac") if key in task}
    return minimize(**task | watched, **more), sum(one.call_count for one in watched.values())


def main():
    warnings.simplefilter("ignore")
    for title, tasks in (("Tuned", TUNED), ("Kept out", KEPT_OUT)):
        print(title)
        for name, task in tasks.items():
            ours, our_calls = calls(gradrace.minimize, task)
            peer, peer_calls = calls(scipy.optimize.minimize, task, method="L-BFGS-B")
            short = f", which stops at {peer.fun:.3g}" * bool(peer.fun > ours.fun + 1e-3)
            print(
                f"  {name}: {ours.verdict} {ours.fun:.3g} in {our_calls} calls, "
                f"{our_calls / peer_calls:.1f} times L-BFGS-B{short}"
            )
