"""Race gradient descent optimizers over many learning rates at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradrace import ops as ops
    from gradrace.api.fit import fit as fit
    from gradrace.api.minimize import minimize as minimize
    from gradrace.api.minimize import scipy_method as scipy_method
    from gradrace.api.model import Model as Model
    from gradrace.api.model import load as load
    from gradrace.api.race import race as race
    from gradrace.api.result import Race as Race
    from gradrace.api.run import Run as Run
    from gradrace.base.errors import FitError as FitError
    from gradrace.base.errors import InputError as InputError
    from gradrace.rules.adaptive import Adadelta as Adadelta
    from gradrace.rules.adaptive import Adagrad as Adagrad
    from gradrace.rules.adaptive import Adam as Adam
    from gradrace.rules.adaptive import Adamax as Adamax
    from gradrace.rules.adaptive import AdamW as AdamW
    from gradrace.rules.adaptive import AMSGrad as AMSGrad
    from gradrace.rules.adaptive import NAdam as NAdam
    from gradrace.rules.adaptive import RAdam as RAdam
    from gradrace.rules.adaptive import RMSprop as RMSprop
    from gradrace.rules.catalog import optimizer as optimizer
    from gradrace.rules.classic import GD as GD
    from gradrace.rules.classic import MBGD as MBGD
    from gradrace.rules.classic import SGD as SGD
    from gradrace.rules.classic import Lion as Lion
    from gradrace.rules.classic import Momentum as Momentum
    from gradrace.rules.classic import Nesterov as Nesterov
    from gradrace.rules.modern import LAMB as LAMB
    from gradrace.rules.modern import SOAP as SOAP
    from gradrace.rules.modern import Muon as Muon
    from gradrace.rules.modern import Prodigy as Prodigy
    from gradrace.rules.modern import ScheduleFree as ScheduleFree
    from gradrace.rules.rule import Rule as Rule

# Names load on first use, so that `gradrace --help` does not wait for NumPy.
_NAMES = {
    "api.minimize": "minimize scipy_method",
    "api.fit": "fit",
    "api.model": "Model load",
    "api.race": "race",
    "api.result": "Race",
    "api.run": "Run",
    "base.errors": "FitError InputError",
    "rules.catalog": "optimizer",
    "rules.rule": "Rule",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}


def _rules() -> dict[str, Any]:
    return {kind.__name__: kind for kind in import_module("gradrace.rules.catalog").RULES.values()}


def __getattr__(name: str) -> Any:
    if name in ("ops", "sklearn", "torch"):
        return import_module(f"gradrace.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("gradrace")
    if name == "__all__":
        return __dir__()
    if name in _HOMES:
        return getattr(import_module(f"gradrace.{_HOMES[name]}"), name)
    if name[:1].isupper() and name in _rules():
        return _rules()[name]
    raise AttributeError(f"module 'gradrace' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(["ops", *_HOMES, *_rules()])
