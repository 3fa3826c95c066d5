"""A ratio under a power has a limit where its denominator is 0, as at a dose of 0."""

import numpy as np
import polars as pl
import pytest

import gradrace


def test_a_hill_curve_with_a_dose_of_zero_is_fitted():
    dose = np.append(0, np.geomspace(0.01, 100, 11))
    response = 5 + 90 * dose**1.5 / (2**1.5 + dose**1.5)
    table = pl.DataFrame({"dose": dose, "y": response})
    model = gradrace.fit(table, formula="y = B + (T-B)/(1+(EC50/dose)^h)")
    assert model.params == pytest.approx({"B": 5, "T": 95, "EC50": 2, "h": 1.5}, rel=1e-6)
