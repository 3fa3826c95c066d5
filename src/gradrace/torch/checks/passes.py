"""Facts from single passes: numbers that are not finite, gradients that never arrive, and
outputs that depend on more than their row."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradrace.base.wording import counted, joined, number
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.subject import Subject, Suspicion, on_batch
from gradrace.torch.checks.watching import Calls, ignores_inputs, layer_name, layers_of, moved
from gradrace.torch.workload.batches import Batch, has_labels, logits_of
from gradrace.torch.workload.graph import floats_in, nodes_behind, parameters_behind

_MOST_NAMED = 4


def _broken(value: Any) -> int:
    return sum(int((~tensor.isfinite()).sum()) for tensor in floats_in(value))


def _named(names: Sequence[str]) -> str:
    more = [f"{len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)
    return joined([*names[:_MOST_NAMED], *more])


def _gradients(subject: Subject, model: nn.Module, batch: Batch) -> tuple[Tensor, Any]:
    model.zero_grad()
    loss, output = subject.run(model, batch)
    if loss.requires_grad:
        subject.workload.backward(loss, model)
    return loss.detach(), output


def _are_finite(loss: Tensor, model: nn.Module) -> bool:
    grads = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
    return not _broken([loss, *grads])


def gradient_faults(subject: Subject, suspects: Sequence[Batch] = ()) -> Iterator[Suspicion]:
    """`suspects` are further batches to look for a non-finite number on."""
    model = subject.model()
    unsound = (one for one in (*subject.training, *subject.held) if _broken(tuple(one)))
    # The last batch may be small, and the highest label out of range.
    labelled = [one for one in subject.training if has_labels(one.target) and one.target.numel()]
    odd = next(unsound, None), max(labelled, key=lambda one: int(one.target.max()), default=None)
    chosen = {
        id(one): one for one in (*odd, *suspects, subject.training[-1], subject.sample) if one
    }
    for batch in chosen.values():
        with on_batch(batch):
            loss, _ = _gradients(subject, model, batch)
        if not _are_finite(loss, model):
            yield Suspicion("non-finite", _first_non_finite(subject, batch))
            return
    yield from _unreached(subject, model)


def _first_non_finite(subject: Subject, batch: Batch) -> str:
    model = subject.model()
    rows = "held-out" if any(batch is one for one in subject.held) else "training"
    parts = {"the input": batch.args, **{f"the input {k}": v for k, v in batch.kwargs.items()}}
    for name, value in {**parts, "the target": batch.target}.items():
        if count := _broken(value):
            return f"In a {rows} batch, {name} holds {counted(count, 'values')} of NaN or infinity."
    for name, tensor in model.named_parameters():
        if count := _broken(tensor):
            return (
                f"The parameter {name} starts with {counted(count, 'values')} of NaN or infinity."
            )
    layers, events, owners = ["the loss"], list[str](), dict[Any, str]()

    def watch(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        given = tree_leaves((args, kwargs))
        # A mask is infinite on purpose, and harms only once it leads to NaN.
        is_meant = _broken(given) or any(isinstance(a, float) and math.isinf(a) for a in given)
        results = floats_in(result := function(*args, **kwargs))
        owners.update(dict.fromkeys(nodes_behind(results, owners), layers[-1]))
        if (count := _broken(results)) and "empty" not in name:
            has_nan = any(one.isnan().any() for one in results)
            if has_nan or not is_meant:
                kind = "NaN" if has_nan else "infinity"
                said = f"In {layers[-1]}, {name} gives {counted(count, 'values')} of {kind}"
                events.append(said)
        return result

    with (
        layers_of(model, lambda name, _: layers.append(name), lambda *_: layers.__delitem__(-1)),
        Calls(watch),
    ):
        loss = subject.run(model, batch)[0]
    if _broken(loss):
        return f"{events[0] if events else 'The loss is not finite'}, before any step."
    events.clear()

    def note(node: Any, results: Any, given: Any) -> None:
        if (count := _broken(results)) and not _broken(given):
            operation = node.name().split("Backward")[0].lower()
            said = f"In {owners.get(node, 'the model')}, the gradient of {operation} has"
            events.append(f"{said} {counted(count, 'values')} of NaN or infinity")

    for node in nodes_behind(loss):
        node.register_hook(partial(note, node))
    subject.workload.backward(loss, model)
    said = events[0] if events else "A gradient is not finite"
    return f"{said}, though the loss is {number(loss.item(), 4)}."


def _without_gradient(model: nn.Module) -> dict[str, nn.Parameter]:
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad and p.numel())
    return {name: p for name, p in trained if p.grad is None or not p.grad.to_dense().any()}


def _unreached(subject: Subject, model: nn.Module) -> Iterator[Suspicion]:
    """A head that is not used has no gradient either, but nor does the loss depend on it."""
    loss, output = subject.run(model, batch := subject.sample)
    # A network inside the loss that is in eval mode, as for a perceptual loss, is meant to rest.
    parts = loss_fn.modules() if isinstance(loss_fn := subject.workload.loss_fn, nn.Module) else ()
    resting = {id(param) for part in parts if not part.training for param in part.parameters()}
    if strays := [one for one in parameters_behind(loss, model) if id(one) not in resting]:
        shapes = _named([str(tuple(one.shape)) for one in strays])
        yield Suspicion(
            "no-gradient",
            f"The loss depends on {counted(sum(map(Tensor.numel, strays)), 'weights')}, of the "
            f"shapes {shapes}, that model.parameters() does not list, so no optimizer moves them.",
        )
    names, others = _without_gradient(model), [subject.training[-1]]
    if names and subject.takes_few_rows and batch.rows > 2:
        # Slopes of 1 and -1, as a hinge has, can cancel over an even number of rows.
        others.append(batch.picked(slice(1 - batch.rows % 2, None)))
    for other in others if names else ():
        # Behind a layer that starts at 0, a gradient arrives from the second step on.
        _gradients(subject, later := subject.jittered(0.03), other)
        still = _without_gradient(later)
        names = {name: param for name, param in names.items() if name in still}
    if not names:
        return

    @torch.no_grad()
    def change_by(some: Any) -> float:
        other = subject.run(subject.jittered(1.0, lambda name: name in some), batch)[0]
        return float((other - loss).abs().nan_to_num(math.inf))

    # An unused head must not be named beside a detached layer.
    tolerance = max(1e-5, subject.rounding) * abs(loss.item())
    if is_detached := change_by(names) > tolerance:
        tops = {name.split(".")[0] for name in names}
        counting = {
            part
            for part in tops
            if not 1 < len(tops) <= _MOST_NAMED
            or change_by([name for name in names if name.split(".")[0] == part]) > tolerance
        }
        names = {k: v for k, v in names.items() if k.split(".")[0] in counting} or names
    elif thrown := _thrown_away(subject, names):
        yield Suspicion(
            "no-gradient",
            f"The result of {_named(thrown)} is worked out and then thrown away, so no gradient "
            "reaches its weights.",
        )
        return
    elif len(names) == sum(param.requires_grad for param in model.parameters()):
        yield Suspicion(
            "no-gradient",
            f"No gradient reaches any weight, and the loss stays at {number(loss.item(), 3)} "
            "when they change.",
        )
        return
    elif not ignores_inputs(output) or not (
        names := {k: v for k, v in names.items() if v.grad is not None}
    ):
        return
    size = counted(sum(param.numel() for param in names.values()), "weights")
    said = f"No gradient reaches {_named(list(names))}, with {size}"
    if not is_detached:
        yield Suspicion("no-gradient", f"{said}, and the output is the same for every row.")
        return
    mode = partial(Calls, _without_detach)
    with mode():
        _gradients(subject, model, batch)
    helps = names.keys() - _without_gradient(model).keys()
    cure = Cure("Remove the detach() between them and the loss", mode) if helps else None
    yield Suspicion("no-gradient", f"{said}, though the loss changes when they do.", cure)


def _thrown_away(subject: Subject, idle: Collection[str]) -> list[str]:
    """The layers with these weights whose caller neither uses nor returns their result."""
    model = subject.model()
    unused = {id(param) for name, param in model.named_parameters() if name in idle}
    weights = {
        layer_name(name, module): {id(one) for one in module.parameters() if one.requires_grad}
        for name, module in model.named_modules()
    }
    modules = {layer_name(name, module): module for name, module in model.named_modules()}
    # For each layer that is running, the idle layers that it has called.
    called, thrown = [list[str]()], list[str]()

    def left(name: str, output: Any) -> None:
        inner = called.pop()
        if weights[name] and weights[name] <= unused:
            called[-1] += [name] if any(one.requires_grad for one in floats_in(output)) else []
        elif inner:
            # A result may also be handed over as an attribute, of the output or of the layer.
            attributes = {k: v for k, v in vars(modules[name]).items() if k != "_parameters"}
            handed = output, getattr(output, "__dict__", None), attributes
            used = {id(getattr(node, "variable", None)) for node in nodes_behind(handed)}
            thrown.extend(layer for layer in inner if weights[layer].isdisjoint(used))

    with layers_of(model, lambda *_: called.append([]), left):
        subject.run(model, subject.sample)
    return list(dict.fromkeys(thrown))


def _without_detach(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    return args[0] if name == "detach" and args[0].grad_fn else function(*args, **kwargs)


@torch.no_grad()
def eval_faults(subject: Subject) -> Iterator[Suspicion]:
    model, batch = subject.jittered(0.03).eval(), subject.sample
    rows, first = batch.rows, _outputs(subject, model, batch, 0)
    if found := _first_difference(first, _outputs(subject, model, batch, 1), slice(None), 0):
        yield Suspicion(
            "random-in-eval",
            f"In eval mode, two passes over the same batch differ by up to {found[1]}. "
            f"It begins in {found[0]}.",
        )
    logits = first[-1][1] if first else None
    if not subject.has_rows or rows < 2 or logits is None or len(logits) != rows:
        return
    # Scores for each pair of rows are meant to depend on both.
    if logits.shape == (rows, rows) and len(batch.inputs) > 1:
        return
    for kept in (slice(rows // 2), slice(rows // 2, None)):
        places = torch.arange(rows)
        others = torch.ones(rows, dtype=torch.bool).index_fill(0, places[kept], False)
        places[others] = places[kept][0]
        second = _outputs(subject, model, batch.picked(places), 0)
        if found := _first_difference(first, second, kept, rows):
            yield Suspicion(
                "rows-mix",
                f"In eval mode, a row's output changes by up to {found[1]} when other rows of its "
                f"batch are replaced. It begins in {found[0]}.",
            )
            return


def _outputs(
    subject: Subject, model: nn.Module, batch: Batch, seed: int
) -> list[tuple[str, Tensor]]:
    """Each layer's, in the order in which they finish, and last the model's."""
    found: list[tuple[str, Tensor]] = []

    def note(name: str, output: Any) -> None:
        if (tensor := logits_of(output)) is not None and floats_in(tensor) and not tensor.is_nested:
            # A few numbers from each row are enough to name a layer.
            flat = tensor.reshape(len(tensor), -1)
            found.append((name, flat[:, :: flat.shape[1] // 257 + 1].clone()))

    with layers_of(model, lambda name, given: note(f"the code just before {name}", given), note):
        logits = logits_of(subject.run(model, batch, seed)[1])
    return [*found, ("the model", logits)] if floats_in(logits) and logits is not None else []


def _first_difference(
    ours: list[tuple[str, Tensor]], theirs: list[tuple[str, Tensor]], kept: slice, rows: int
) -> tuple[str, str] | None:
    """The first layer that differs in these rows, and by how much the output does, if it does."""

    def gap(one: Tensor, other: Tensor) -> float:
        if one.shape != other.shape or (rows and len(one) != rows) or not one[kept].numel():
            return 0.0
        gaps = (one - other).nan_to_num(0, 0, 0).abs()
        return float((gaps * moved(one, other))[kept].max())

    if not (ours and (size := gap(ours[-1][1], theirs[-1][1]))):
        return None
    pairs = zip(ours, theirs, strict=False)
    return next((a[0] for a, b in pairs if gap(a[1], b[1])), "the model"), number(size, 2)
