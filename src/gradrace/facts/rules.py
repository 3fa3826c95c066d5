"""Notes on what an update rule comes down to where a problem lacks what it was made for."""

from gradrace.facts.fact import Fact


class NoMatrix(Fact):
    rule: str
    sentence = "There is no matrix here for {rule}, so it is only its `update`."


class NoMatrixSoAdamW(NoMatrix):
    sentence = "There is no matrix here for {rule}, so it is AdamW."


class NoMatrixSoAdam(NoMatrix):
    sentence = "There is no matrix here for {rule}, so it is Adam after a first step at rest."
