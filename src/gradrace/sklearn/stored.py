"""What a pickled estimator has learnt: plain values with a version, and the way there from 0.3.0.

A pickle names the classes in it, so this state holds none of gradrace's.
"""

import sys
from dataclasses import fields, replace
from types import ModuleType
from typing import Any

from gradrace.base.errors import InputError
from gradrace.fitting.online import Online
from gradrace.losses.catalog import describe_loss, described_loss
from gradrace.models.file import describe_blend, read_blend
from gradrace.models.predictor import Predictor
from gradrace.problems.data import Task
from gradrace.rows.scaling import Moments

VERSION = 3
_KEY, _LEARNT = "_learnt", ("_online", "_task_learnt")


def plain(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns an estimator's attributes, ready to be pickled."""
    if "_online" not in attributes:
        return attributes
    online, task = map(attributes.get, _LEARNT)
    blend = attributes.get("_blend")
    learnt = _plain(online, task) | {"blend": blend and describe_blend(blend)}
    return _without(attributes, [*_LEARNT, "_blend"]) | {_KEY: learnt}


def restored(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns an estimator's attributes, from those that any release pickled."""
    if "fit_intercept" not in attributes:
        attributes = _from_0_3_0(attributes)
    # Up to 0.4.0 there were no such parameters.
    attributes = {"model": "linear", "budget": None} | attributes
    if (learnt := attributes.get(_KEY)) is None:
        return attributes
    if learnt["version"] > VERSION:
        raise InputError("this estimator was pickled by a newer gradrace. Upgrade gradrace.")
    online, task = dict(learnt["online"]), learnt["task"]
    if online["model"]:
        online["model"] = Predictor(**online["model"])
        online["moments"] = tuple(Moments(**each) for each in online["moments"])
    if task:
        loss = _loss_from_1(*task["loss"]) if learnt["version"] == 1 else task["loss"]
        task = Task(**task | {"loss": described_loss(loss)})
    blend = read_blend(*learnt["blend"]) if learnt.get("blend") else None
    parts = {"_online": Online(**online), "_task_learnt": task, "_blend": blend}
    return _without(attributes, [_KEY]) | parts


def _without(attributes: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


def _plain(online: Any, task: Any) -> dict[str, Any]:
    def values(instance: Any, kind: Any) -> dict[str, Any]:
        return {field.name: getattr(instance, field.name) for field in fields(kind)}

    state = values(online, Online)
    if online.model:
        state["model"] = values(online.model, Predictor)
        state["moments"] = [values(each, Moments) for each in online.moments]
    if task:
        task = values(task, Task) | {"loss": describe_loss(task.loss)}
    return {"version": VERSION, "online": state, "task": task}


def _loss_from_1(name: str, delta: float, q: float) -> dict[str, Any]:
    """Version 1 kept the same two settings for every loss."""
    return {"loss": name, "delta": delta, "q": q}


def _from_0_3_0(attributes: dict[str, Any]) -> dict[str, Any]:
    """Version 0.3.0 pickled its inner objects, and lacked some parameters."""
    added = {"fit_intercept": True, "random_state": None, "warm_start": False, "tune": False}
    attributes = added | attributes
    if old := attributes.get("_online"):
        online = Online(old.model, old.moments, old.loss, old.extremes)
        if runs := old.runs:
            online = replace(online, steps=runs.step, state=runs.state, carry=runs.carry)
        attributes["_online"] = online
    if task := attributes.get("_task_learnt"):
        loss = described_loss({"loss": task.loss.name, "delta": task.loss.delta})
        attributes["_task_learnt"] = replace(task, loss=loss)
    return plain(_without(attributes, ["_model"]))


def _stand_in(module: str, *names: str) -> None:
    """Lets pickle find classes of 0.3.0 that have gone. They only carry their attributes."""
    sys.modules[module] = home = ModuleType(module)
    vars(home).update({name: type(name, (), {}) for name in names})


_stand_in("gradrace.api.online", "Online")
_stand_in("gradrace.problems.losses", "Loss", "_squared", "_huber", "_poisson", "_logistic")
_stand_in("gradrace.problems.scaling", "Moments")
_stand_in("gradrace.racing.runs", "Recipe", "Runs")
