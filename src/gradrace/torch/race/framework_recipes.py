"""A run as Python source, for the user's `Trainer` or `LightningModule`."""

import re

from gradrace.base.messages import say
from gradrace.torch.race.recipe import commented
from gradrace.torch.race.trainer_arguments import TrainerChanges

# Matches the comments at the end of a plain recipe, which assume nothing of the user's trainer.
_LAST_COMMENTS = re.compile(r"(\n(#.*)?)+\Z")

_LIGHTNING_METHOD = """\
def configure_optimizers(self):
    optimizer, scheduler = configure(self)
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]"""
_LIGHTNINGS_OWN = """\
def configure(model):
    return model.configure_optimizers()"""
_TRAINERS_OWN = """\
def configure(model):
    return None, None"""


def for_lightning(plain: str | None) -> str:
    """Returns a recipe with the method that uses it. Without one, the run is the user's own."""
    if plain is None:
        note = say("This run is your own configure_optimizers, so there is nothing to change.")
        return _source(commented(note, _LIGHTNINGS_OWN))
    note = say("In your LightningModule, this takes the place of configure_optimizers.")
    return _source(_LAST_COMMENTS.sub("", plain), commented(note, _LIGHTNING_METHOD))


def for_trainer(plain: str | None, changes: TrainerChanges) -> str:
    """Returns a recipe with the arguments that go with it. Without one, it is the user's own."""
    lines = (f"    {name}={value!r}," for name, value in changes.by_name().items())
    arguments = "\n".join(["arguments = dict(", *lines, ")"])
    if plain is None:
        note = say("This run is your trainer's own, so Trainer builds its optimizer as before.")
        first = commented(note, _TRAINERS_OWN)
    else:
        first = _LAST_COMMENTS.sub("", plain)
    return _source(first, commented(_how_to_use(changes), arguments))


def _how_to_use(changes: TrainerChanges) -> str:
    if changes.is_own and changes.kept < changes.steps:
        return say(
            "Its best check came before the end of its {steps:# steps}. To stop there on the same "
            "schedule, change these TrainingArguments, and pass the run's optimizers(model) to "
            "Trainer as optimizers.",
            steps=changes.steps,
        )
    if changes.is_own:
        return say("The run had these TrainingArguments, and otherwise yours.")
    if changes.needs_optimizers:
        return say(
            "For your Trainer, change these TrainingArguments, and pass "
            "optimizers=configure(model)."
        )
    return say(
        "For your Trainer, change these TrainingArguments. It warms up one step later than the "
        "run did, unless you also pass optimizers=configure(model)."
    )


def _source(*parts: str) -> str:
    return "\n\n".join(parts) + "\n"
