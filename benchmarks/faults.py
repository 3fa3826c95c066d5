"""How many planted faults `gradrace.torch.check` names, its false alarms, and its cost."""

import time

import torch

import gradrace.torch
from benchmarks import fault_cases, fault_cases_held_out, fault_cases_tasks, fault_cases_varied
from benchmarks.timing import against

STEPS = 100


def training_seconds(make, loss, train, _):
    """Of 100 plain steps, with their loading."""
    model, taken, began = make(), 0, time.perf_counter()
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
    while taken < STEPS:
        for batch, taken in zip(train, range(taken + 1, STEPS + 1), strict=False):  # noqa: B007, B020
            optimizer.zero_grad()
            (loss(model(*batch[:-1]), batch[-1]) if loss else model(**batch).loss).backward()
            optimizer.step()
    return time.perf_counter() - began


def scored(title, faults, healthy):
    print(title)
    named, cured, alarms, costs = [], 0, [], []
    for kind, cases in faults.items():
        for name, case in cases.items():
            findings = {one.kind: one for one in gradrace.torch.check(*case())}
            named.append(kind in findings)
            cured += kind in findings and bool(findings[kind].cure)
            if findings.keys() != {kind}:
                print(f"  {name}: {kind} was planted; found {', '.join(findings) or 'nothing'}")
    for name, case in healthy.items():
        arguments, began = case(), time.perf_counter()
        findings = gradrace.torch.check(*arguments)
        costs.append(
            ((seconds := time.perf_counter() - began), seconds / training_seconds(*arguments))
        )
        alarms += [f"  {name}: false alarm, {finding}" for finding in findings]
    share, (seconds, ratios) = sum(named) / len(named), zip(*costs, strict=True)
    print(*alarms, sep="\n", end="\n" * bool(alarms))
    usual, most = STEPS * sorted(ratios)[len(ratios) // 2], STEPS * max(ratios)
    print(
        f"  {sum(named)} of {len(named)} faults named ({against(share, 0.9)}), {cured} with a cure;"
        f" {len(alarms)} false alarms on {len(healthy)} healthy models\n"
        f"  a check takes up to {max(seconds):.1f} s: the time of {usual:.0f} steps at the median,"
        f" and {most:.0f} at most ({against(most, STEPS, False)})"
    )


def main():
    from benchmarks.recipe_tasks import minilm

    gradrace.torch.check(*fault_cases.HEALTHY["plain"]())
    pretrained = {"a pretrained transformer": lambda: minilm()[:4]}
    print("The checks were developed on the first three sets.")
    scored(
        "Small classifiers and regressions", fault_cases.FAULTS, fault_cases.HEALTHY | pretrained
    )
    scored("Varied models", fault_cases_varied.FAULTS, fault_cases_varied.HEALTHY)
    scored("Whole tasks", fault_cases_tasks.FAULTS, fault_cases_tasks.HEALTHY)
    scored(
        "Written without sight of the checks",
        fault_cases_held_out.FAULTS,
        fault_cases_held_out.HEALTHY,
    )
