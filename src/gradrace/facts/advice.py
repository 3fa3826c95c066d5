"""Advice on a race, and the changes that it can recommend.

A change is a phrase, which the advice takes as a field.
"""

from collections.abc import Sequence

from gradrace.facts.fact import Fact

# Changes.


class LowerTheRate(Fact):
    sentence = "lower the rate"


class RaiseTheRate(Fact):
    sentence = "raise the rate"


class ChangeTheRate(Fact):
    sentence = "change the rate"


class ScaleTheColumns(Fact):
    sentence = "scale the columns"


class LetTheRateDecay(Fact):
    sentence = "let the rate decay"


class RunLonger(Fact):
    sentence = "run longer"


class StartToOneSide(Fact):
    sentence = "start a little to one side"


class TuneTheSettings(Fact):
    sentence = "tune the settings"


# Cures for a race whose best run failed.


class Cure(Fact):
    changes: Sequence[Fact]
    loss: float
    rate: float
    sentence = "Advice: {changes:and}. This was tried, and reached {loss:7 digits}, the minimum:"


class CureAtNewRate(Cure):
    sentence = (
        "Advice: {changes:and}. This was tried, and reached {loss:7 digits}, the minimum, at lr "
        "{rate:number}:"
    )


class PartialCure(Cure):
    sentence = (
        "Advice: {changes:and}. This was tried, and reached {loss:7 digits}, closer, though not "
        "the minimum:"
    )


class PartialCureAtNewRate(Cure):
    sentence = (
        "Advice: {changes:and}. This was tried, and reached {loss:7 digits}, closer, though not "
        "the minimum, at lr {rate:number}:"
    )


# Tuning that changes the ranking.


class TuningFlips(Fact):
    optimizer: str
    rate: float
    length: Fact
    rival: str
    sentence = (
        "Advice: tune the settings too. This was tried, and the ranking flips: {optimizer} at lr "
        "{rate:number} reaches the minimum in {length}, ahead of {rival}:"
    )


class TuningFlipsBelowWinner(TuningFlips):
    sentence = (
        "Advice: tune the settings too. This was tried, and the ranking flips below the winner: "
        "{optimizer} at lr {rate:number} reaches the minimum in {length}, ahead of {rival}:"
    )
