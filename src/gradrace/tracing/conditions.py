"""The conditions that users write in formulas, at which a formula may jump.

Each compares the sign of a difference with 0. `sign` is known to jump, so no proof takes such a
formula for smooth, as it does the `where` that joins the two halves of `sigmoid`.
"""

import operator
from collections.abc import Callable

from gradrace.tracing.functions import sign, where
from gradrace.tracing.program import Program, in_order
from gradrace.tracing.value import Value

COMPARISONS: dict[str, Callable[[Value, float], Value]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def compared(left: Value, comparison: str, right: Value) -> Value:
    """Returns the condition that two values stand in one of the `COMPARISONS`."""
    return COMPARISONS[comparison](sign(left - right), 0.0)


def with_guarded_branches(result: Value) -> Value:
    """Returns the same calculation, in which each branch sees the inputs only if it is chosen.

    Derivatives then pass through a `where` as they leave a branch. That drops whatever an unchosen
    branch gives, so bounds on them stay known where it is undefined.
    """
    rebuilt: dict[int, Value] = {}
    for node in in_order([result]):
        args = tuple(rebuilt.get(id(arg), arg) for arg in node.args)
        if node.op == "where" and any(each.op == "sign" for each in in_order(args[:1])):
            condition, if_true, if_false = args
            args = condition, _only_if(condition, if_true), _only_if(~condition, if_false)
        if any(new is not old for new, old in zip(args, node.args, strict=True)):
            rebuilt[id(node)] = Value(node.op, args)
    return rebuilt.get(id(result), result)


def _only_if(condition: Value, branch: Value) -> Value:
    inputs = (node for node in in_order([branch]) if node.op == "input")
    guarded = {node.name: where(condition, node, 0.0) for node in inputs}
    return Program.record({"0": branch}).applied(guarded)["0"]
