"""Drop-in replacements for `torch.optim`, each step fused into one pass over memory."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError('gradrace.torch needs PyTorch. Run: pip install "gradrace[torch]"')

from gradrace.torch.checks.check import check
from gradrace.torch.optim.dropins import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    NAdam,
    RAdam,
    RMSprop,
)
from gradrace.torch.optim.groups import Chained, clipped, parameter_groups
from gradrace.torch.optim.modern import SOAP, AdamWScheduleFree, Lamb, Muon, Prodigy
from gradrace.torch.optim.optimizer import RuleOptimizer, scheduler
from gradrace.torch.optim.scaling import rescaled
from gradrace.torch.race.race import race

__all__ = [
    "SGD",
    "SOAP",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Chained",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RuleOptimizer",
    "check",
    "clipped",
    "parameter_groups",
    "race",
    "rescaled",
    "scheduler",
]
