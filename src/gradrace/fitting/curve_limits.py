"""Refuses a formula that is too large to be fitted in reasonable time and memory."""

from gradrace.base.errors import InputError
from gradrace.curves.grouped import GroupedCurve
from gradrace.curves.thresholds import Thresholds
from gradrace.notation.equation import Equation
from gradrace.notation.groups import GroupedEquation
from gradrace.options import Options

# The search for starting values takes too long on a larger formula.
MOST_PARAMETERS, _MOST_OPERATIONS = 100, 2000
# A model holds the covariance of all its parameters, which for so many takes 72 MB.
_MOST_WITH_GROUPS = 3000


def check_size(equation: Equation, options: Options) -> None:
    """Raises an error for too many parameters or operations."""
    if isinstance(equation, GroupedEquation):
        check_size(equation.base, options)
        _check_groups(equation, options)
    elif (
        len(equation.parameters) > MOST_PARAMETERS
        or len(equation.model.instructions) > _MOST_OPERATIONS
    ):
        raise InputError(
            "the formula is too large: the limits are {parameters} parameters and "
            "{operations:,} operations.",
            parameters=MOST_PARAMETERS,
            operations=_MOST_OPERATIONS,
        )


def _check_groups(equation: GroupedEquation, options: Options) -> None:
    """Allows many parameters wherever the fit can take one group at a time."""
    if (count := len(equation.parameters)) <= MOST_PARAMETERS:
        return
    if count > _MOST_WITH_GROUPS:
        raise InputError(
            "The levels make {count:,} parameters, and the limit is {limit:,}. --by fits any "
            "number of groups, each alone.",
            count=count,
            limit=_MOST_WITH_GROUPS,
        )
    curve = GroupedCurve(equation)
    if len(curve.border) > MOST_PARAMETERS:
        message = (
            "Only the levels of one column may make more than {limit} parameters, but here "
            "{besides:,} do not belong to {column:quoted}."
        )
    elif options.verb == "race":
        message = "A race takes up to {limit} parameters, but {name} and the others make {count:,}."
    elif Thresholds(curve.base).breakpoints:
        message = (
            "A piecewise formula takes up to {limit} parameters, but the levels make {count:,}. "
            "--by fits any number of groups, each alone."
        )
    else:
        return
    raise InputError(
        message,
        limit=MOST_PARAMETERS,
        count=count,
        besides=len(curve.border),
        column=equation.columns[equation.width + curve.main],
        name=next(iter(equation.base.subscripts)),
    )
