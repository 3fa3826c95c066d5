"""The ways in which a job can differ from the one that its checkpoint belongs to."""

from gradrace.facts.fact import Fact


class SettingChanged(Fact):
    setting: str
    before: str
    now: str
    sentence = "{setting} was {before}, and is now {now}"


class SettingAdded(Fact):
    setting: str
    now: str
    sentence = "{setting} was not given, and is now {now}"


class SettingRemoved(Fact):
    setting: str
    before: str
    sentence = "{setting} was {before}, and is now not given"


class FunctionLeadsElsewhere(Fact):
    sentence = "the function, its args or its jac now lead elsewhere"
