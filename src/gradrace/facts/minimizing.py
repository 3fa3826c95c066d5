"""What is said of a Python function, and of how `minimize` ended on it."""

from gradrace.facts.fact import Fact


class NearLocalMinimum(Fact):
    distance: float
    value: float
    sentence = "It is within {distance:2 digits} of a local minimum, f = {value:number}."


class AtLocalMinimum(Fact):
    value: float
    sentence = "It is within rounding of a local minimum, f = {value:number}."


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
