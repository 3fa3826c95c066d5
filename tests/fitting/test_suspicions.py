"""When a fit is too good to be true."""

import numpy as np

import gradrace


def test_a_leak_is_suspected_only_if_the_held_out_rows_are_perfect_too():
    x = np.random.default_rng(0).normal(size=(600, 3))
    y = np.arange(600) % 2
    x[:, 0] += 20 * y
    training, truth = (x[:300], y[:300]), y[300:].copy()
    assert (
        "gives the target away" in gradrace.fit(training, validation=(x[300:], truth)).warnings[0]
    )
    truth[:5] = 1 - truth[:5]
    model = gradrace.fit(training, validation=(x[300:], truth))
    assert (model.predict(x[:300]) == y[:300]).all() and model.score["accuracy"] > 0.98
    assert "suspiciously perfect" not in " ".join(model.warnings)
