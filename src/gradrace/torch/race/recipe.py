"""A run as Python source, for the user's own training loop."""

import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from gradrace.base.wording import counted
from gradrace.problems.problem import Length
from gradrace.racing.entrants import spec_text
from gradrace.rules.rule import Optimizer, Rule
from gradrace.rules.tracing import trace_step
from gradrace.torch.race.entrants import Groups, TorchOptimizer, code_for

# The schedules that are the same in a run of any length.
_ENDLESS = "constant", "inverse-sqrt"
_ON_OVERRUN = """
    def on_step(*_):
        if scheduler.last_epoch == steps:
            warnings.warn(f"The schedule ended after {steps} steps. Raise steps.")

    optimizer.register_step_pre_hook(on_step)"""


def recipe_for(
    optimizer: Optimizer,
    rate: float,
    groups: Groups,
    run: Length,
    accumulate: int,
    precision: Any,
    is_hugging_face: bool,
    is_on_cpu: bool,
) -> str:
    """It defines `configure(model, steps)`, which gives the optimizer and the scheduler."""
    assert isinstance(optimizer, Rule | TorchOptimizer)
    code, module = code_for(optimizer, rate, groups)
    schedule = spec_text(optimizer.schedule.name, optimizer.schedule.changed_settings())
    modules = {"gradrace.torch", module, *(["torch"] if "torch.optim." in code else [])}
    arguments, body = f"optimizer, {schedule!r}, steps", [f"    optimizer = {code}"]
    if isinstance(optimizer, TorchOptimizer) and optimizer.has_modes:
        body.append("    optimizer.train()")
    if run.kept < run.steps:
        body.append(f"    stop = {run.kept} if steps == {run.steps} else None  # Its best check.")
        arguments += ", stop"
    body.append(f"    scheduler = gradrace.torch.scheduler({arguments})")
    if run.kept < run.steps or optimizer.schedule.name not in _ENDLESS:
        body.append(_ON_OVERRUN)
        modules.add("warnings")
    notes = " ".join(_notes(optimizer, run, accumulate, precision))
    lines = [
        *(f"import {name}" for name in sorted(modules - {"", "gradrace", "torch.optim"})),
        "",
        *textwrap.wrap(notes, 80, initial_indent="# ", subsequent_indent="# "),
        f"def configure(model, steps={run.steps}):",
        *body,
        "    return optimizer, scheduler",
    ]
    if is_hugging_face:
        lines += _for_trainer(run, accumulate, precision, is_on_cpu)
    return "\n".join(lines) + "\n"


def _notes(
    optimizer: Rule | TorchOptimizer, run: Length, accumulate: int, precision: Any
) -> Iterator[str]:
    each = counted(run.batch_size or 0, "rows")
    if accumulate > 1:
        each = f"{accumulate} batches of {each}, with the mean of their losses"
    yield (
        f"After torch.manual_seed({run.seed}), make the model, and train for "
        f"{counted(run.kept, 'steps')} of {each}. For another length, give steps."
    )
    yield "Step the scheduler after each step of the optimizer."
    if precision:
        yield f"Run the model and the loss inside torch.autocast with {precision}."
    if precision is torch.float16:
        yield "Use a GradScaler, and call its unscale_() before each step."
    if (
        trace_step(optimizer).reports_elsewhere
        if isinstance(optimizer, Rule)
        else optimizer.has_modes
    ):
        yield "Call optimizer.eval() before you score or save, and optimizer.train() to go on."


def _for_trainer(run: Length, accumulate: int, precision: Any, is_on_cpu: bool) -> list[str]:
    given = {"max_steps": run.kept, "per_device_train_batch_size": run.batch_size}
    given["max_grad_norm"] = 0
    if accumulate > 1:
        given["gradient_accumulation_steps"] = accumulate
    if precision:
        given["bf16" if precision is torch.bfloat16 else "fp16"] = True
    if is_on_cpu:
        given["use_cpu"] = True
    keywords = ", ".join(f"{key}={value}" for key, value in given.items())
    return [
        "",
        "# With Hugging Face's Trainer, which shuffles in its own way, and so ends elsewhere:",
        f"# arguments = TrainingArguments({keywords})",
        "# Trainer(model, arguments, train_dataset=data, optimizers=configure(model))",
    ]
