"""A run as Python source, for the user's own training loop."""

import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from gradrace.base.messages import say
from gradrace.problems.problem import Length
from gradrace.racing.defaults import follows_size
from gradrace.rules.rule import Optimizer, Rule
from gradrace.rules.tracing import trace_step
from gradrace.torch.race.entrants import Groups, TorchOptimizer, code_for, schedule_text


def recipe_for(
    optimizer: Optimizer,
    rate: float,
    groups: Groups,
    run: Length,
    accumulate: int,
    precision: Any,
    is_hugging_face: bool,
    is_on_cpu: bool,
    width: int,
) -> str:
    """Returns source that defines `configure(model, steps)`, for an optimizer and a scheduler."""
    assert isinstance(optimizer, Rule | TorchOptimizer)
    code, module = code_for(optimizer, rate, groups)
    schedule = schedule_text(optimizer.schedule)
    modules = {"gradrace.torch", module, *(["torch"] if "torch.optim." in code else [])}
    arguments, body = f"optimizer, {schedule!r}, steps", [f"    optimizer = {code}"]
    if isinstance(optimizer, TorchOptimizer) and optimizer.has_modes:
        body.append("    optimizer.train()")
    usual_steps: int | None = run.steps
    if run.kept < run.steps:
        # Only a call without steps stops early, whatever length another asks for.
        usual_steps = None
        body += [
            "    stop = None",
            "    if steps is None:",
            f"        steps, stop = {run.steps}, {run.kept}  # It stops at its best check.",
        ]
        arguments += ", stop"
    if follows_size(optimizer):
        body += [
            "    # This adjusts the rate and the decay to another width or length.",
            f"    gradrace.torch.rescaled(optimizer, model, steps, from_width={width}, "
            f"from_steps={run.steps})",
        ]
    body.append(f"    scheduler = gradrace.torch.scheduler({arguments})")
    notes = " ".join(_notes(optimizer, run, accumulate, precision))
    lines = [
        *(f"import {name}" for name in sorted(modules - {"", "gradrace", "torch.optim"})),
        "",
        commented(notes, f"def configure(model, steps={usual_steps}):"),
        *body,
        "    return optimizer, scheduler",
    ]
    if is_hugging_face:
        lines += _trainer_hint(run, accumulate, precision, is_on_cpu)
    return "\n".join(lines) + "\n"


def commented(note: str, code: str) -> str:
    """Returns the code below a comment."""
    return "\n".join([*textwrap.wrap(note, 80, initial_indent="# ", subsequent_indent="# "), code])


def _notes(
    optimizer: Rule | TorchOptimizer, run: Length, accumulate: int, precision: Any
) -> Iterator[str]:
    """Yields the sentences of the comment that says how to use the recipe."""
    if accumulate > 1:
        template = (
            "After torch.manual_seed({seed}), make the model, and train for {steps:# steps} of "
            "{batches} batches of {rows:# rows}, with the mean of their losses."
        )
    else:
        template = (
            "After torch.manual_seed({seed}), make the model, and train for {steps:# steps} of "
            "{rows:# rows}."
        )
    yield say(template, seed=run.seed, steps=run.kept, batches=accumulate, rows=run.batch_size or 0)
    if run.model:
        yield say("Make the model with {settings}.", settings=run.model.keywords)
    yield "For another length, give steps."
    yield "Step the scheduler after each step of the optimizer."
    if precision:
        yield say("Run the model and the loss inside torch.autocast with {dtype}.", dtype=precision)
    if precision is torch.float16:
        yield "Use a GradScaler, and call its unscale_() before each step."
    if isinstance(optimizer, Rule):
        has_modes = trace_step(optimizer).reports_elsewhere
    else:
        has_modes = optimizer.has_modes
    if has_modes:
        yield "Call optimizer.eval() before you score or save, and optimizer.train() to go on."


def _trainer_hint(run: Length, accumulate: int, precision: Any, is_on_cpu: bool) -> list[str]:
    """Returns comment lines that show the recipe in Hugging Face's Trainer."""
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
