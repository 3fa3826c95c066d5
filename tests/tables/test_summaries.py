"""Rows of statistics below a table are refused, and data that only resembles them is read."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import read_table

import gradrace

STATISTICS = {
    "Sum|合计": pd.DataFrame.sum,
    "Average|平均值": pd.DataFrame.mean,
    "Std. Dev.|标准差": pd.DataFrame.std,
    "SD (n)|总体标准差": lambda table: table.std(ddof=0),
    "SEM|标准误": pd.DataFrame.sem,
    "Median|中位数": pd.DataFrame.median,
    "Min|最小值": pd.DataFrame.min,
    "Max|最大值": pd.DataFrame.max,
    "n|样本量": pd.DataFrame.count,
}


def samples(rows=12, seed=0):
    rng = np.random.default_rng(seed)
    temp = rng.normal(58, 5, rows)
    table = pd.DataFrame({"temp": temp, "y": 120 - 0.8 * temp + rng.normal(size=rows)})
    table.iloc[3, 0] = np.nan
    return table.round(1).set_axis([f"S{at}" for at in range(rows)])


def summarized(table, names, language=0):
    rows = {name.split("|")[language]: STATISTICS[name](table).round(2) for name in names}
    return pd.concat([table, pd.DataFrame(rows).T]).rename_axis("sample").reset_index()


@pytest.mark.parametrize("language", [0, 1])
@pytest.mark.parametrize("rows", [12, 700])
def test_any_statistics_in_any_order_are_refused(tmp_path, rows, language):
    rng = np.random.default_rng(rows + language)
    mixed = [rng.permutation(list(STATISTICS))[:count] for count in (2, 3, 5, 9)]
    for names in [*([name] for name in STATISTICS), *mixed]:
        table = summarized(samples(rows), names, language)
        table.to_csv(path := tmp_path / "a.csv", index=False)
        with pytest.raises(gradrace.InputError, match="sums up"):
            read_table(path, "y")
        with pytest.raises(gradrace.InputError, match=f"Row {rows + 1} .*sums up"):
            read_table(table, "y")


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("block", [60, 2_000_000])
def test_every_command_refuses_them(tmp_path, monkeypatch, labelled, block):
    monkeypatch.setattr("gradrace.tables.formats.text.BLOCK_CHARACTERS", block)
    table = summarized(samples(40), ["Average|平均值", "Std. Dev.|标准差"])
    table.iloc[:, 0 if labelled else 1 :].to_csv(path := tmp_path / "a.csv", index=False)
    works = [
        lambda: gradrace.fit(path),
        lambda: gradrace.fit(path, formula="y = a*temp + b"),
    ]
    if labelled:
        works.append(lambda: gradrace.fit(samples().dropna()).predict(path))
    for work in works:
        with pytest.raises(gradrace.InputError, match="Line 42 sums up"):
            work()


def test_a_streamed_table_is_checked(tmp_path):
    table = summarized(samples(20_000), ["Min|最小值", "Max|最大值"])
    table.to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(gradrace.InputError, match="Line 20002 sums up"):
        gradrace.fit(path, memory="200KB")


@pytest.mark.parametrize("names", [["Max"], ["Min", "Max"], ["NC", "SD"], ["Median"]])
def test_a_label_alone_is_no_summary(names):
    table = samples().rename_axis("sample").reset_index()
    table.iloc[-len(names) :] = [[name, 55.5 + at, 71.5] for at, name in enumerate(names)]
    assert len(read_table(table, "y").target) == 12


@pytest.mark.parametrize("levels", [(-100, 100), (0, 200), (100.5, 300.25)])
def test_the_centre_points_of_a_design_are_data(levels):
    corners = np.array(list(itertools.product(levels, repeat=5)))
    points = np.vstack([corners, *[corners.mean(axis=0)] * 3])
    table = pd.DataFrame(points, columns=list("abcde")).assign(y=points.sum(axis=1))
    assert len(read_table(table, "y").target) == 35
