"""What is said of a Python function, and of how `minimize` ended on it."""

from gradrace.facts.fact import Fact


class SomeLocalMinimum(Fact):
    """A noun phrase for `NearMinimum` and `AtMinimum`, where no other minima were looked for."""

    value: float
    sentence = "a local minimum, f = {value:number}"


class FunctionChanged(Fact):
    """A clause in the refusal of a checkpoint. `argument` is "function" or "jac"."""

    argument: str
    sentence = "the {argument} gave other results than it does now"


class StoppedByCallback(Fact):
    sentence = "The callback stopped it."


class RaisedAtLine(Fact):
    # The exception's repr.
    error: str
    line: int
    file: str
    sentence = (
        "The function raised {error} at line {line} of {file}, which counts as leaving its domain."
    )


class RaisedInCompiledCode(Fact):
    error: str
    sentence = "The function raised {error} in compiled code, which counts as leaving its domain."
