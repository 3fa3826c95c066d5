"""A run as Python source, for the user's own training loop."""

import textwrap
from typing import Any

from gradrace.base.wording import counted
from gradrace.problems.problem import Length
from gradrace.racing.entrants import Foreign, spec_text
from gradrace.rules.rule import Optimizer, Rule
from gradrace.rules.tracing import trace_step
from gradrace.torch.race.entrants import Groups, code_for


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
    """It defines `configure(model)`, which gives the optimizer and the scheduler."""
    assert isinstance(optimizer, Rule | Foreign)
    code, module = code_for(optimizer, rate, groups)
    schedule = spec_text(optimizer.schedule.name, optimizer.schedule.changed_settings())
    stop = f", stop={run.kept}" * (run.kept < run.steps)
    each = f"{counted(run.batch_size or 0, 'rows')}"
    each = (
        f"{accumulate} batches of {each}, with the mean of their losses" if accumulate > 1 else each
    )
    notes = [
        f"After torch.manual_seed({run.seed}), make the model, and train for "
        f"{counted(run.kept, 'steps')} of {each}.",
        "Step the scheduler after each step of the optimizer.",
    ]
    if precision:
        scaler = ", and use a GradScaler" * str(precision).endswith(".float16")
        notes.append(f"Run the model and the loss inside torch.autocast with {precision}{scaler}.")
    if isinstance(optimizer, Rule) and trace_step(optimizer).reports_elsewhere:
        notes.append("Call the optimizer's eval() before you score or save the model.")
    modules = {"gradrace.torch", module, "torch" * ("torch.optim." in code)} - {
        "",
        "gradrace",
        "torch.optim",
    }
    lines = [
        *(f"import {name}" for name in sorted(modules)),
        "",
        *textwrap.wrap(" ".join(notes), 80, initial_indent="# ", subsequent_indent="# "),
        "def configure(model):",
        f"    optimizer = {code}",
        f"    scheduler = gradrace.torch.scheduler(optimizer, {schedule!r}, {run.steps}{stop})",
        "    return optimizer, scheduler",
    ]
    if is_hugging_face:
        given = (
            f"max_steps={run.kept}, per_device_train_batch_size={run.batch_size}, max_grad_norm=0"
        )
        given += f", gradient_accumulation_steps={accumulate}" * (accumulate > 1)
        given += f", {'bf16' if 'bfloat' in str(precision) else 'fp16'}=True" * bool(precision)
        given += ", use_cpu=True" * is_on_cpu
        lines += [
            "",
            "# With Hugging Face's Trainer, which shuffles in its own way, and so ends elsewhere:",
            f"# arguments = TrainingArguments({given})",
            "# Trainer(model, arguments, train_dataset=data, optimizers=configure(model))",
        ]
    return "\n".join(lines) + "\n"
