"""The default fit beside scikit-learn's cross-validated models, on rows that neither has seen."""

import sys
import time
import warnings
from functools import partial

import numpy as np
from scipy.stats import gmean
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris, load_wine
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import gradrace
from benchmarks.penalty_tasks import KEPT_OUT_OF_TUNING, SUBSAMPLES, SUBSAMPLES_KEPT_OUT, TUNED_ON
from benchmarks.timing import against, compare
from gradrace.sklearn import GDClassifier, GDRegressor

SMALL, LARGE, MOST_TEST_ROWS = 1000, 10_000, 30_000
SETS = {
    "Tuned on": TUNED_ON,
    "Kept out of tuning": KEPT_OUT_OF_TUNING,
    "Subsamples": SUBSAMPLES,
    "Subsamples kept out": SUBSAMPLES_KEPT_OUT,
}


def cross_validated(classes):
    if classes:
        return LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000, n_jobs=-1)
    return RidgeCV(np.logspace(-4, 5, 19))


def peer(frame, classes, has_blanks=False):
    x = frame.drop(columns="y")
    numbers = list(x.select_dtypes("number"))
    words = [name for name in x if name not in (*numbers, "text")]
    scaled = make_pipeline(SimpleImputer(), StandardScaler()) if has_blanks else StandardScaler()
    parts = [
        ("numbers", scaled, numbers),
        ("levels", OneHotEncoder(handle_unknown="ignore"), words),
    ]
    if "text" in x:
        parts.append(
            ("text", TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), "text")
        )
    return make_pipeline(ColumnTransformer(parts), cross_validated(classes)).fit(x, frame.y)


def ours(frame, classes):
    task = "classification" if classes else "regression"
    return gradrace.fit(frame, target="y", task=task, text="text" if "text" in frame else None)


def measured(task):
    """Each side's mean test loss and median seconds. A small table is split several times."""
    frame, results = task.load(), []
    has_blanks = bool(frame.select_dtypes("number").isna().any(axis=None))
    for seed in range(10 if task.rows < 1000 else 3 if task.rows <= 15_000 else 1):
        shuffled = frame.sample(frac=1, random_state=seed).reset_index(drop=True)
        training, test = shuffled[: task.rows], shuffled[task.rows :][:MOST_TEST_ROWS]
        for fit in (ours, partial(peer, has_blanks=has_blanks)):
            began = time.perf_counter()
            model = fit(training, task.classes)
            seconds, x = time.perf_counter() - began, test.drop(columns="y")
            if task.classes:
                loss = log_loss(test.y, model.predict_proba(x), labels=np.unique(training.y))
            else:
                loss = mean_squared_error(test.y, model.predict(x))
            results.append((loss, seconds))
    losses, seconds = np.reshape(results, (-1, 2, 2)).transpose(2, 0, 1)
    return losses.mean(axis=0), np.median(seconds, axis=0)


def without_a_score():
    """The estimators give no held-out score, so they do the same work as the peers."""
    print("The estimators on small tables of numbers: the peer's time over ours")
    for load in (load_diabetes, load_breast_cancer, load_wine, load_iris):
        x, y = load(return_X_y=True)
        has_classes = load is not load_diabetes
        own = GDClassifier() if has_classes else GDRegressor()
        other = make_pipeline(StandardScaler(), cross_validated(has_classes))
        seconds, _ = compare({model: partial(model.fit, x, y) for model in (own, other)})
        print(
            f"  {load.__name__:26} {1e3 * seconds[own]:.1f} ms against "
            f"{1e3 * seconds[other]:.1f} ms, {seconds[other] / seconds[own]:.2f}"
        )


def main(only=()):
    warnings.simplefilter("ignore")
    for task in (TUNED_ON["Boston"], TUNED_ON["Titanic"]):
        ours(frame := task.load(), task.classes), peer(frame, task.classes, True)
    without_a_score()
    on_small = {}
    print("The default fit: our test loss over the peer's, and the peer's time over ours")
    for title, tasks in SETS.items():
        ratios = []
        print(title)
        for name, task in tasks.items():
            if only and not any(own in name or own == title for own in only):
                continue
            (loss, theirs), (seconds, their_seconds) = measured(task)
            ratios.append(loss / theirs)
            if task.rows < SMALL:
                on_small.setdefault(task.classes, []).append(their_seconds / seconds)
            goal = f" ({against(their_seconds / seconds, 2)})" if task.rows >= LARGE else ""
            print(
                f"  {name:26} {task.kind:15} {task.rows:7,} rows: loss {ratios[-1]:.3f}; "
                f"{seconds:6.2f} s against {their_seconds:6.2f} s, "
                f"{their_seconds / seconds:5.2f}{goal}",
                flush=True,
            )
        if ratios:
            print(f"  worst {max(ratios):.3f} ({against(max(ratios), 1.03, False)}), ", end="")
            print(f"mean {np.mean(ratios):.3f} ({against(np.mean(ratios), 1, False)})")
    for classes, speeds in on_small.items():
        print(
            f"{len(speeds)} tasks of under {SMALL:,} rows, {'with' if classes else 'without'} "
            f"classes: geometric mean {gmean(speeds):.2f} ({against(gmean(speeds), 1)}), "
            f"from {min(speeds):.2f} to {max(speeds):.2f}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
