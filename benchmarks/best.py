"""`--model best` beside default CatBoost and LightGBM, and beside LightGBM tuned by Optuna."""

import resource
import subprocess
import sys
import time
import warnings

import numpy as np

import gradrace
from benchmarks.commands import DATA
from benchmarks.table_tasks import ALSO_TUNED_ON, HEADLINE, KEPT_OUT_OF_TUNING
from benchmarks.timing import against

# Tuning used the splits from 0 to 3.
SEED = 100
BUDGET_FACTOR = 10
SEARCHED = "concrete", "diamond", "red wine", "German credit", "power plant", "credit scoring"


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def error(model, classes, test):
    """The RMSE, or the log loss if there are classes."""
    rows = test.drop(columns="y")
    if classes is None:
        return float(np.sqrt(np.mean((model.predict(rows) - test.y) ** 2)))
    codes = test.y.map({name: code for code, name in enumerate(classes)}).to_numpy()
    return float(-np.log(model.predict_proba(rows)[np.arange(len(test)), codes]).mean())


def ours(training, test, **options):
    model, seconds = timed(lambda: gradrace.fit(training, target="y", model="best", **options))
    return error(model, model.classes, test), seconds


def categories(frame):
    return [name for name in frame.columns.drop("y") if frame[name].dtype.kind not in "if"]


def catboost(training, test, has_classes):
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if has_classes else CatBoostRegressor
    model = kind(verbose=0, allow_writing_files=False, cat_features=categories(training))
    _, seconds = timed(lambda: model.fit(training.drop(columns="y"), training.y))
    return error(model, model.classes_ if has_classes else None, test), seconds


def for_lightgbm(*frames):
    """LightGBM wants plain names, and categories declared as such."""
    kinds = dict.fromkeys(categories(frames[0]), "category")
    names = {name: f"x{at}" for at, name in enumerate(frames[0].columns.drop("y"))}
    return [frame.astype(kinds).rename(columns=names) for frame in frames]


def lightgbm(training, test, has_classes, **settings):
    from lightgbm import LGBMClassifier, LGBMRegressor

    training, test = for_lightgbm(training, test)
    model = (LGBMClassifier if has_classes else LGBMRegressor)(verbose=-1, **settings)
    _, seconds = timed(lambda: model.fit(training.drop(columns="y"), training.y))
    return error(model, model.classes_ if has_classes else None, test), seconds


def tuned_lightgbm(training, test, has_classes, seconds):
    """TPE on a fifth held out, with early stopping. The best trial is fitted again on all rows."""
    import optuna
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    (rows,), cut = for_lightgbm(training), len(training) // 5
    x, y = rows.drop(columns="y"), rows.y

    def objective(trial):
        settings = {
            "learning_rate": trial.suggest_float("learning_rate", 0.01, 0.2, log=True),
            "num_leaves": trial.suggest_int("num_leaves", 4, 256, log=True),
            "min_child_samples": trial.suggest_int("min_child_samples", 2, 100, log=True),
            "colsample_bytree": trial.suggest_float("colsample_bytree", 0.4, 1),
            "subsample": trial.suggest_float("subsample", 0.5, 1),
            "reg_lambda": trial.suggest_float("reg_lambda", 1e-3, 30, log=True),
        }
        kind = LGBMClassifier if has_classes else LGBMRegressor
        model = kind(verbose=-1, n_estimators=3000, subsample_freq=1, **settings)
        stop = early_stopping(50, verbose=False)
        model.fit(x[cut:], y[cut:], eval_set=[(x[:cut], y[:cut])], callbacks=[stop])
        trial.set_user_attr("n_estimators", model.best_iteration_)
        return min(model.best_score_["valid_0"].values())

    optuna.logging.disable_default_handler()
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, timeout=seconds)
    settings = study.best_params | study.best_trial.user_attrs
    return lightgbm(training, test, has_classes, subsample_freq=1, **settings)[0]


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def beside_catboost(title, tasks, goals):
    print(f"{title}: test error and time, over default CatBoost's")
    ratios = []
    for name, task in tasks.items():
        split = task.split(SEED)
        peer, own = catboost(*split, task.classes), ours(*split)
        ratios.append([*np.divide(own, peer), *np.divide(lightgbm(*split, task.classes), peer)])
        print(
            "  {:16} ours {:.3f} in {:.2f}; LightGBM {:.3f} in {:.2f}".format(name, *ratios[-1]),
            f"(ours {own[1]:.2f} s, CatBoost {peer[1]:.2f} s)",
        )
    errors, times, *of_lightgbm = np.transpose(ratios)
    figures = geometric_mean(errors), np.median(errors), errors.max(), geometric_mean(times)
    names = "geometric mean", "median", "worst", "time"
    for name, figure, goal in zip(names, figures, (*goals, 0.5), strict=True):
        print(f"  {name} {figure:.3f} ({against(figure, goal, False)})")
    print("  LightGBM: error {:.3f}, time {:.3f}".format(*map(geometric_mean, of_lightgbm)))


def beside_optuna():
    print(f"With {BUDGET_FACTOR} times the default's time: our error over tuned LightGBM's")
    ratios = []
    for name in SEARCHED:
        task = (HEADLINE | ALSO_TUNED_ON | KEPT_OUT_OF_TUNING)[name]
        split = task.split(SEED)
        usual, seconds = ours(*split)
        longer, taken = ours(*split, budget=f"{BUDGET_FACTOR * seconds:.2f}s")
        peer = tuned_lightgbm(*split, task.classes, BUDGET_FACTOR * seconds)
        ratios.append(longer / peer)
        print(f"  {name:16} {ratios[-1]:.3f} in {taken:.1f} s; by default {usual / peer:.3f}")
    figure = geometric_mean(ratios)
    print(f"  geometric mean {figure:.3f} ({against(figure, 1, False)})")


def made_up(rows, seed):
    """Friedman's first function, with a step, a product, and 22 columns of noise."""
    rng = np.random.default_rng(seed)
    x = rng.random((rows, 30))
    a, b, c, d, e, f, g, h = x[:, :8].T
    truth = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return x, truth + 4 * (f > 0.7) + 8 * (g - 0.5) * (h > 0.4) + rng.normal(size=rows)


def a_million_rows():
    (x, y), (new, truth) = made_up(10**6, 0), made_up(10**5, 1)
    model, seconds = timed(lambda: gradrace.fit((x, y), model="best"))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    from lightgbm import LGBMRegressor

    peer, peer_seconds = timed(lambda: LGBMRegressor(verbose=-1).fit(x, y))
    errors = [np.sqrt(np.mean((each.predict(new) - truth) ** 2)) for each in (model, peer)]
    print(
        f"A million rows of 30 columns: RMSE {errors[0]:.4f} in {seconds:.1f} s and "
        f"{gigabytes:.2f} GB; LightGBM {errors[1]:.4f} in {peer_seconds:.1f} s"
    )
    seconds = min(timed(lambda: model.predict(new[:1]))[1] for _ in range(100))
    print(f"  one row is predicted in {1e3 * seconds:.2f} ms")


def main():
    warnings.simplefilter("ignore")
    # In a process of its own, so that its memory is its own.
    script = "from benchmarks.best import a_million_rows; a_million_rows()"
    subprocess.run([sys.executable, "-c", script], check=True)
    if not DATA.is_dir():
        print("The real tables are skipped, since GRADRACE_TEST_DATA names no folder")
        return
    # Kernels are compiled once for each kind of target, and then kept.
    for name in ("concrete", "German credit", "segment"):
        ours(*HEADLINE[name].split(0))
    beside_catboost("The 14 tables", HEADLINE, (0.92, 0.97, 1.05))
    beside_catboost("Tables kept out of tuning", KEPT_OUT_OF_TUNING, (0.93, 0.98, 1.08))
    beside_optuna()
