"""`GDRegressor` and `GDClassifier`."""

import copy
import numbers
import warnings
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from gradrace.api.job import Job
from gradrace.api.request import Request
from gradrace.base.arrays import Array, Numbered, is_sparse, width_of
from gradrace.base.checks import to_whole_number
from gradrace.base.errors import InputError
from gradrace.cluster.connection import address_of
from gradrace.facts import data as facts
from gradrace.fitting.data import Data
from gradrace.fitting.examples import array_examples, checked_weights, for_training
from gradrace.fitting.online import BatchTrainer, Online
from gradrace.fitting.training import Fitter
from gradrace.models.blend import Blend
from gradrace.models.predictor import (
    Predictor,
    Scorer,
    likeliest_class,
    log_probabilities,
    probabilities,
)
from gradrace.models.scoring import assess
from gradrace.options import DECLARED, Options
from gradrace.problems.data import Task
from gradrace.racing.records import losses_at
from gradrace.rows.arrays import as_features
from gradrace.sklearn import stored

_INPUT = {"dtype": (np.float64, np.float32), "accept_sparse": ("csr", "csc", "coo")}
_CURVE_POINTS = 30


class _Batches(NamedTuple):
    """What `partial_fit` keeps while the parameters stay as they are. It is never pickled."""

    setting: tuple[list[int], str]
    # The parameters are held, so that no other object can take the identity of one.
    values: list[Any]
    task: Task
    class_weight: Any
    trainer: BatchTrainer


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """What the regressor and the classifier share."""

    _task: str
    _online: Online
    # Where it is set, it predicts in place of the linear model in `_online`.
    _blend: Blend | None = None
    _batches: _Batches | None = None
    lr_: float | None

    def _labelled(self, y: Array) -> Array:
        """Returns the target as training takes it."""
        return y

    def _data(self, x: Array, y: Array, sample_weight: Any, **overrides: Any) -> Data:
        # The others are scikit-learn's own, such as warm_start, or a subclass's.
        params = {name: value for name, value in self.get_params().items() if name in DECLARED}
        seed = overrides["seed"] if "seed" in overrides else self._seed()
        given = params | {"task": self._task, "seed": seed} | overrides
        # In scikit-learn, a weight of 3 means three copies of the row.
        counts = None if sample_weight is None else checked_weights(sample_weight, len(y))
        examples = array_examples(x, self._labelled(y), count=counts)
        return Data(examples, None, Options.of("estimator", given), [])

    def _seed(self) -> int:
        if self.random_state is None:
            return to_whole_number("seed", self.seed, 0, 2**61)
        if isinstance(self.random_state, numbers.Integral):
            return to_whole_number("random_state", self.random_state, 0, 2**61)
        return int(check_random_state(self.random_state).randint(2**31))

    def _earlier(self, data: Data) -> Predictor | None:
        """Returns the model so far, if `warm_start` asks for it."""
        if self.warm_start and data.options.wants_best:
            raise InputError('model="best" trains from the start, so it takes no warm_start.')
        if not (self.warm_start and hasattr(self, "loss_")):
            return None
        before, task, columns = self._task_learnt, data.task, data.answers.columns
        alike = before.classes == task.classes and before.hidden == task.hidden
        alike &= before.loss.name == task.loss.name
        if not alike or width_of(columns) != len(self._model.centres):
            raise InputError(
                "warm_start needs the features, classes, loss and layers of the last fit."
            )
        return self._model.narrowed(columns) if isinstance(columns, Numbered) else self._model

    def _fit(self, data: Data) -> Self:
        """Trains on all rows, and sets the fitted attributes."""
        earlier = self._earlier(data)
        with Job(Request(None, data.options)).resources(data.first_problem) as resources:
            fitter = Fitter(data, resources, None, earlier)
            fitter.check_options()
            with fitter.on_threads():
                trained = fitter.train()
        whole = trained.problem
        if run := trained.run:
            places = np.unique(np.linspace(0, len(run.marks) - 1, _CURVE_POINTS).astype(int))
            self.loss_curve_ = losses_at(whole, [(run, places.tolist())])[0].tolist()
            self.optimizer_, self.lr_ = run.setup.optimizer.name, run.rate
            self.settings_ = run.setup.settings
            self.n_iter_ = max(-(-int(run.taken) // whole.steps_per_epoch(run.setup.batch_size)), 1)
        elif trained.solved:
            self.loss_curve_ = [whole.start_loss, trained.loss]
            self.optimizer_, self.lr_, self.settings_ = "newton", None, {}
            self.n_iter_ = trained.solved.optimum.steps
        else:
            self.loss_curve_ = [whole.start_loss, trained.loss]
            self.optimizer_, self.lr_, self.settings_, self.n_iter_ = "muon", None, {}, 1
        columns = whole.names.columns
        self._blend = trained.blend and trained.blend.widened(columns)
        self.model_ = "blend" if trained.blend else "linear" if trained.is_linear else "network"
        self.l2_, self.l1_ = whole.l2, whole.l1
        self.validation_loss_ = assess(trained.trials).loss if trained.trials else None
        online = Online.of(trained.model, whole)
        self._task_learnt, self._batches = whole.task, None
        if trained.verdict.name not in ("minimum", trained.is_linear or "undecided"):
            warnings.warn(trained.verdict.reason, ConvergenceWarning, stacklevel=3)
        return self._adopt(online, trained.loss, trained.verdict.name, trained.verdict.reason)

    def _step(self, x: Any, y: Array, sample_weight: Any) -> Self:
        """Trains for one epoch on a batch."""
        seed, values = self._seed(), [getattr(self, name) for name in self._get_param_names()]
        # The text shows a list or a dict that was changed in place.
        setting = [*map(id, values)], repr(values)
        if not (self._batches and self._batches.setting == setting):
            data = self._data_of_batch(x, y, sample_weight, seed)
            if not hasattr(self, "loss_"):
                options = replace(data.options, verb="partial_fit", validation=0)
                self._task_learnt = replace(data, options=options).whole.problem.task
            trainer = BatchTrainer(self._task_learnt, data.options)
            self._batches = _Batches(setting, values, data.task, data.options.class_weight, trainer)
        *_, task, class_weight, trainer = self._batches
        given = array_examples(x, self._labelled(y), sample_weight, like=Numbered(x.shape[1]))
        earlier = getattr(self, "_online", None) or Online()
        online = trainer.after(earlier, for_training(given, task, class_weight), seed)
        self.optimizer_, self.lr_ = trainer.rule.name, trainer.rate
        self.loss_curve_ = getattr(self, "loss_curve_", [])
        self.loss_curve_.append(online.loss)
        self._blend, self.model_ = None, "network" if self._task_learnt.hidden else "linear"
        self.n_iter_, self.l2_, self.l1_ = 1, self._task_learnt.l2, self._task_learnt.l1
        reason = str(facts.TrainedOnBatches(loss=online.loss))
        return self._adopt(online, online.loss, "undecided", reason)

    def _data_of_batch(self, x: Any, y: Array, sample_weight: Any, seed: int) -> Data:
        """Returns the data that settles the task and the options of `partial_fit`."""
        return self._data(x, y, sample_weight, seed=seed)

    def _passes_over(self, sample_weight: Any, rows: int) -> bool:
        """Returns whether the batch has no weight. It teaches nothing, but counts as a call."""
        if sample_weight is None or checked_weights(sample_weight, rows, may_be_zero=True).any():
            return False
        self._online = getattr(self, "_online", Online())
        return True

    def _adopt(self, online: Online, loss: float, verdict: str, reason: str) -> Self:
        """Keeps the model, and shows it in the attributes that scikit-learn's users expect."""
        self._online, self.loss_, self.verdict_, self.reason_ = online, loss, verdict, reason
        for name in ("coef_", "intercept_", "coefs_", "intercepts_"):
            self.__dict__.pop(name, None)
        if self._blend:
            return self
        if (model := self._model).layers:
            self.coefs_ = [model.slopes.T, *(layer[:-1] for layer in model.layers)]
            self.intercepts_ = [model.intercepts, *(layer[-1] for layer in model.layers)]
            return self
        self.coef_ = model.slopes if model.classes else model.slopes[0]
        self.intercept_ = model.intercepts if model.classes else float(model.intercepts[0])
        return self

    @property
    def _model(self) -> Predictor:
        assert self._online.model
        return self._online.model

    def _scores(self, x: Any) -> Array:
        """Returns the scores of new rows, as (rows, outputs)."""
        plain = self._plain(x)
        if isinstance(plain, np.ndarray):
            largest = np.finfo(np.float64).max
            bounds = np.repeat([[-largest], [largest]], plain.shape[1], axis=1)
            suspects, scores = self._scorer.screened(plain, bounds)
            if not len(suspects):
                return self._scorer.scores(plain) if scores is None else scores
        if plain is None or not _is_finite(plain):
            check_is_fitted(self, "loss_")
            plain = validate_data(self, x, reset=False, **_INPUT)
        return self._scorer.scores(as_features(plain, is_read_once=True))

    @property
    def _scorer(self) -> Scorer:
        """The model that predicts."""
        return self._blend or self._model

    def _learns_by_batches(self) -> bool:
        return str(self.model).lower() != "best"

    def _plain(self, x: Any) -> Any:
        """Returns x as floats in the columns of training, or None if it is not simply that.

        If those are finite, they need none of scikit-learn's slow checks.
        """
        names, known = getattr(x, "columns", None), getattr(self, "feature_names_in_", None)
        if names is not None and known is not None and list(names) == list(known):
            x = x.to_numpy() if hasattr(x, "to_numpy") else None
        elif known is not None:
            return None
        is_csr = is_sparse(x) and x.format == "csr"
        if not (is_csr or type(x) is np.ndarray) or not hasattr(self, "loss_"):
            return None
        is_alike = x.dtype in _INPUT["dtype"] and x.shape[1:] == (self.n_features_in_,)
        return x if is_alike and x.shape[0] else None

    def _validated_batch(self, x: Any, y: Any, **more: Any) -> tuple[Any, Array]:
        plain = self._plain(x)
        if plain is not None and _is_finite(plain) and _is_plain_target(y, plain.shape[0]):
            return plain, y
        first = not hasattr(self, "_online")
        return validate_data(self, x, y, reset=first, **more, **_INPUT)  # type: ignore[no-any-return]

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        """Returns the parameters' names, which scikit-learn would read afresh at each call."""
        return list(super()._get_param_names())

    def __getstate__(self) -> dict[str, Any]:
        """Returns plain values. A Dask client cannot be copied, so its address stands in."""
        attributes = dict(super().__getstate__())
        attributes.pop("_batches", None)
        state = stored.plain(attributes)
        return state | {"scheduler": address_of(self.scheduler)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored.restored(state))

    def __sklearn_clone__(self) -> Any:
        """Clones share the client itself, with its credentials."""
        clone = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.scheduler = self.scheduler
        return clone

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _is_finite(features: Any) -> bool:
    return bool(np.isfinite(features.data if is_sparse(features) else features).all())


def _is_plain_target(y: Any, rows: int) -> bool:
    is_numbers = type(y) is np.ndarray and y.shape == (rows,) and y.dtype.kind in "fi"
    return is_numbers and bool(np.isfinite(y).all())


class GDRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Regression that needs no scaling or tuning, with the keywords of `gradrace.fit`.

    >>> GDRegressor().fit([[1], [2], [3]], [5, 7, 9]).coef_.round(9)
    array([2.])
    """

    _task = "regression"

    def __init__(
        self,
        *,
        model: str = "linear",
        budget: float | str | None = None,
        loss: str = "squared",
        l2: Any = "auto",
        l1: Any = 0.0,
        fit_intercept: bool = True,
        hidden: Any = None,
        log_target: bool = False,
        scale: bool = True,
        validation: float | None = None,
        optimizer: Any = None,
        lr: Any = None,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | str | None = None,
        schedule: str | None = None,
        tune: bool = False,
        seed: int = 0,
        random_state: Any = None,
        warm_start: bool = False,
        scheduler: Any = None,
    ) -> None:
        self.fit_intercept, self.warm_start = fit_intercept, warm_start
        self.model, self.budget, self.random_state = model, budget, random_state
        self.loss, self.l2, self.l1, self.log_target = loss, l2, l1, log_target
        self.hidden, self.scale, self.validation, self.seed = hidden, scale, validation, seed
        self.optimizer, self.lr, self.schedule, self.scheduler = optimizer, lr, schedule, scheduler
        self.steps, self.epochs, self.batch_size, self.tune = steps, epochs, batch_size, tune

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains on all rows, and returns the estimator."""
        x, y = validate_data(self, X, y, y_numeric=True, **_INPUT)
        return self._fit(self._data(x, y, sample_weight))

    @available_if(_Estimator._learns_by_batches)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains for one epoch on these rows, going on from the model so far."""
        x, y = self._validated_batch(X, y, y_numeric=True)
        if self._passes_over(sample_weight, len(y)):
            return self
        return self._step(x, y, sample_weight)

    def predict(self, X: Any) -> Array:
        """Returns the predicted value for each row."""
        scores = self._scores(X)
        return self._scorer.predictions_at(scores)


class GDClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Logistic or softmax classification that needs no scaling or tuning.

    >>> GDClassifier().fit([[0], [1], [5], [6]], list("aabb")).predict([[2], [4]]).tolist()
    ['a', 'b']
    """

    _task = "classification"

    def __init__(
        self,
        *,
        model: str = "linear",
        budget: float | str | None = None,
        loss: str | None = None,
        l2: Any = "auto",
        l1: Any = 0.0,
        fit_intercept: bool = True,
        hidden: Any = None,
        class_weight: Any = None,
        scale: bool = True,
        validation: float | None = None,
        optimizer: Any = None,
        lr: Any = None,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | str | None = None,
        schedule: str | None = None,
        tune: bool = False,
        seed: int = 0,
        random_state: Any = None,
        warm_start: bool = False,
        scheduler: Any = None,
    ) -> None:
        self.fit_intercept, self.warm_start = fit_intercept, warm_start
        self.model, self.budget, self.random_state = model, budget, random_state
        self.loss, self.l2, self.l1, self.class_weight = loss, l2, l1, class_weight
        self.hidden, self.scale, self.validation, self.seed = hidden, scale, validation, seed
        self.optimizer, self.lr, self.schedule, self.scheduler = optimizer, lr, schedule, scheduler
        self.steps, self.epochs, self.batch_size, self.tune = steps, epochs, batch_size, tune

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains on all rows, and returns the estimator."""
        x, y = validate_data(self, X, y, **_INPUT)
        check_classification_targets(y)
        weighted = y if sample_weight is None else y[checked_weights(sample_weight, len(y)) > 0]
        self.classes_ = np.unique(weighted)
        return self._fit(self._data(x, y, sample_weight, class_weight=self._class_weights()))

    @available_if(_Estimator._learns_by_batches)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Trains for one epoch on these rows. The first call needs all the `classes` to come."""
        first = not hasattr(self, "_online")
        x, y = self._validated_batch(X, y)
        # Labels that are among the classes need no second look, which takes longer than an epoch.
        is_known = not first and np.isin(y, self.classes_).all()
        if not (is_known and y.dtype.kind in "iubU"):
            check_classification_targets(y)
        if first and classes is None:
            raise InputError("classes must be passed on the first call to partial_fit.")
        if first:
            self.classes_ = np.unique(classes)
        named = self.classes_ if classes is None else np.unique(classes)
        is_known = is_known or np.isin(y, self.classes_).all()
        if not (is_known and np.array_equal(named, self.classes_)):
            raise InputError("y and classes must keep to the classes of the first call.")
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise InputError(
                "class_weight 'balanced' needs all rows. Give a weight for each class."
            )
        if self._passes_over(sample_weight, len(y)):
            return self
        return self._step(x, y, sample_weight)

    def decision_function(self, X: Any) -> Array:
        """Returns each class's score or, of two classes, the log-odds of the second."""
        scores = self._scores(X)
        if len(self.classes_) > 2:
            return scores
        return scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0]

    def predict_log_proba(self, X: Any) -> Array:
        """Returns the logarithms of `predict_proba`."""
        return log_probabilities(self._scores(X))

    def predict_proba(self, X: Any) -> Array:
        """Returns each row's probabilities, with a column for each of `classes_`."""
        return probabilities(self._scores(X))

    def predict(self, X: Any) -> Array:
        """Returns the likeliest class for each row."""
        codes = likeliest_class(self._scores(X))
        return np.asarray(self.classes_[codes])

    def _labelled(self, y: Array) -> Array:
        return np.asarray(np.searchsorted(self.classes_, y))

    def _data_of_batch(self, x: Any, y: Array, sample_weight: Any, seed: int) -> Data:
        # A batch may lack some classes, so the task comes from a row of each.
        every = np.zeros((len(self.classes_), 1)), self.classes_, None
        return self._data(*every, class_weight=self._class_weights(), seed=seed)

    def _class_weights(self) -> Any:
        """Returns the class weights, keyed by each class's place in `classes_`."""
        if not isinstance(self.class_weight, dict):
            return self.class_weight
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        unweighted, unknown = places.keys() - self.class_weight, self.class_weight.keys() - places
        if unweighted and unknown:
            raise InputError(
                "class_weight names a class that is not among {classes}.", classes=list(places)
            )
        return {places[label]: w for label, w in self.class_weight.items() if label in places}
