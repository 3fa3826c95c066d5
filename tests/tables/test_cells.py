"""No part of a cell is thrown away, types are kept, and `predict` reads as `fit` does."""

import datetime as dt
import re
import shlex
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import command, read_table

import gradrace
from gradrace.options import Options
from gradrace.tables.formats.opening import open_table
from gradrace.tables.hints import Hints


@pytest.fixture
def table(write):
    def table(cells, name="x", y=None, file="table.csv"):
        y = np.arange(len(cells)) ** 2 + 0.5 if y is None else y
        return write(f"{name},y\n" + "".join(map('"{}",{}\n'.format, cells, y)), file)

    return table


def quietly(work, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return work(*args, **options)


AMOUNTS = {
    "9000|1.2万|3亿|2万亿": [9000, 12e3, 3e8, 2e12],
    "350万元|1.5亿元|8000元|20万": [35e5, 15e7, 8000, 2e5],
    "120.0K|1.20M|3k|2.5B|900": [12e4, 12e5, 3000, 25e8, 900],
    "10k|1.2m|2bn": [1e4, 12e5, 2e9],
    "$1.2M|$300K|-$5|7": [12e5, 3e5, -5, 7],
    "1.2 million|3 billion|40": [12e5, 3e9, 40],
    "120.00|(40.00)|（7）|5": [120, -40, -7, 5],
    "$(1,200.50)|($3)|$7.25": [-1200.5, -3, 7.25],
    "36.00-|5.5|1,200.5-": [-36, 5.5, -1200.5],
    "(2.5%)|10%": [-0.025, 0.1],
    "1.5 万 元|2 亿 元": [15e3, 2e8],
    "8千/月|1.2万/月|2万/月": [8000, 12e3, 2e4],
    "`1.50|`-2.25|`3.00": [1.5, -2.25, 3],
    '=""1.5""|=""7""|=""2""': [1.5, 7, 2],
    "3|(跳过)|5|…|[NULL]": [3, 4, 5, 4, 4],
    "1.5m|2.25m|3m": [1.5, 2.25, 3],
    "5千克|7.5千克": [5, 7.5],
    "25岁|31岁|30|44岁": [25, 31, 30, 44],
    "13:30:00|25:30:00|0:00:01.5": [48600, 91800, 1.5],
    "1h 30m|45m|2h|90s": [5400, 2700, 7200, 90],
    "2小时30分|45分钟|1天": [9000, 2700, 86400],
    "45 min|1.5 h": [2700, 5400],
    "PT1H30M|PT45S": [5400, 45],
    "1 days 02:00:00|0 days 00:00:30|-1 days +23:00:00": [93600, 30, -3600],
    "59:30|1:02:10|3:05": [3570, 3730, 185],
    "8.5 bhp|0|61 bhp|74.5 bhp|70|90 bhp": [8.5, 0, 61, 74.5, 70, 90],
    "58.5 bhp|0|61.5 bhp|70 bhp|90 bhp": [58.5, 70, 61.5, 70, 90],
    "1.5 bhp|2.5 bhp|null bhp|3.5 bhp|4.5 bhp|2 bhp|4 bhp|1 bhp|5 bhp|bhp": [
        *(1.5, 2.5, 3, 3.5, 4.5, 2, 4, 1, 5, 3)
    ],
    "1 year|2.5 years|3 years|4 years|9 years": [1, 2.5, 3, 4, 9],
    "$5|$ -|$7|$9|$3": [5, 6, 7, 9, 3],
    "3|暂无信息|5|未知|/": [3, 4, 5, 4, 4],
}


@pytest.mark.parametrize("cells", AMOUNTS)
def test_what_stands_around_a_number_counts(table, cells):
    values = AMOUNTS[cells]
    assert read_table(path := table(cells.split("|"))).features[:, 0] == pytest.approx(values)
    model = gradrace.fit(table(cells.split("|"), y=values), task="regression", l2=0)
    assert quietly(model.predict, path) == pytest.approx(values, abs=1e-9 * max(values))


@pytest.mark.parametrize(
    "cells",
    [
        "577.00|36.00 CR|125.00|139.00",
        "500|2 kg|700|3 kg|4 kg",
        "9000|1.2m|3.5m|2m",
        "$5|€7|$9|$11",
        "1.2|<0.5|3.4|5.6",
        "1|two|3|4",
        "|".join(f"{'△' * (n % 2)}{n}.5" for n in range(30)),
        "1|十二|3|4",
        "1|inf|3|4",
        "1h 30m|45m|90|2h|3h",
        "26:00:00|1:30|0:20:00",
    ],
)
def test_two_forms_are_refused_and_never_called_missing(table, cells):
    with pytest.raises(gradrace.InputError, match=r"Line \d, column 'x'") as caught:
        read_table(table(cells.split("|")))
    assert "--missing" not in str(caught.value)


def test_names_that_begin_with_digits_are_categories(table):
    found = read_table(table(["1.5L", "1.5T", "2.0L", "2.0T"] * 2))
    assert found.columns == ("x=1.5L", "x=1.5T", "x=2.0L", "x=2.0T")


def test_new_rows_may_spell_an_amount_otherwise(table):
    model = gradrace.fit(table(["1万", "2万", "3.5万"], y=[1, 2, 3.5]))
    new = table(["8000", "2亿", "$1806.13", "(5k)"], file="new.csv")
    assert quietly(model.predict, new) == pytest.approx([0.8, 2e4, 0.180613, -0.5])
    with pytest.raises(gradrace.InputError, match=r"'1\.2m'"):
        model.predict(table(["1.2m"], file="new.csv"))


def test_a_time_without_a_day_may_be_a_duration(table):
    hours = [1, 3, 5, 8, 11, 13, 16, 18]
    model = gradrace.fit(table([f"{h}:30:00" for h in hours], y=[2 * h + 1 for h in hours]))
    assert model.predict(table(["30:00:00"], file="new.csv")) == pytest.approx([60])


def test_one_message_has_a_cure_for_every_column(write):
    rows = [f"{n},{n * n},{n % 2},{n}.5" for n in range(12)]
    rows[3:6] = "don't know,9,1,1", "4,tbc,0,2", "5,25,3+,7"
    path = write("\n".join(['a,b,"c, d",y', *rows]))
    refused = command("fit", path)
    assert refused.returncode == 2 and all(f"Line {n}" in refused.stderr for n in (5, 6, 7))
    cured = command("fit", path, *shlex.split(refused.stderr.rpartition(" add ")[2]))
    assert cured.returncode == 0 and "12 rows, 5 features" in cured.stdout


@pytest.mark.parametrize("memory", [None, "100KB"])
@pytest.mark.parametrize("levels", [["AA", "Aa", "aa"], ["3.1", "3.10", "3.9"], ["01", "1", "2"]])
def test_levels_that_each_occur_often_stay_apart(table, levels, memory):
    path = table(levels * 2000, y=[1.5, 7, 2] * 2000)
    model = gradrace.fit(path, memory=memory, categorical="x" if "1" in levels else None)
    assert sorted(model.coef) == sorted(f"x={level}" for level in levels)
    for level, value in zip(levels, [1.5, 7, 2], strict=True):
        assert model.predict(table([level], file="new.csv")) == pytest.approx([value])


@pytest.mark.parametrize("memory", [None, "100KB"])
def test_a_stray_spelling_joins_its_level(table, memory):
    path = table(["oslo"] * 9 + ["Oslo", "Rome"] * 3000, y=[1.5] * 9 + [1.5, 4] * 3000)
    model = gradrace.fit(path, memory=memory, task="regression")
    assert list(model.coef) == ["x=Oslo", "x=Rome"]
    assert model.predict(table(["ROME"], file="new.csv")) == pytest.approx([4])


def test_numbers_that_two_sources_rounded_differently_stay_numbers(table):
    assert read_table(table(["1.5", "1.50", "2.5", "2.50", "3.5", "3.50"] * 5)).columns == ("x",)


@pytest.mark.parametrize(
    ("others", "classes"),
    [(["EU", "AS"], 3), (["EMEA", "APAC"], 3), (["male", "female"], 2), (["TRUE", "FALSE"], 2)],
)
def test_na_is_a_class_among_codes(write, others, classes):
    rows = [f"{at},{label}" for at, label in enumerate([*others, "NA"] * 3)]
    assert len(set(read_table(write("\n".join(["x,y", *rows]))).target)) == classes


@pytest.mark.parametrize("library", [pd, pl])
def test_typed_text_keeps_its_values(library, write):
    columns = {"where": ["NA", "Europe", None] * 4, "zip": ["10001", "20500"] * 6}
    frame = library.DataFrame(columns | {"y": [1.5, 4, 9] * 4})
    model = gradrace.fit(frame)
    assert list(model.coef) == [
        "where=Europe",
        "where=NA",
        "where=(blank)",
        "zip=10001",
        "zip=20500",
    ]
    assert model.predict(write("where,zip\nNA,10001\n,20500\n")) == pytest.approx([1.5, 9])


def test_numbers_that_are_text_by_accident_stay_numbers():
    assert read_table(pd.DataFrame({"x": ["1", "2", "?"] * 9, "y": range(27)})).columns == ("x",)
    assert read_table(pd.DataFrame({"x": ["1", "2"] * 9, "y": "1"}), "y").columns == ("x",)


def test_a_typed_duration_is_the_same_written_out(write):
    frame = pd.DataFrame({"x": pd.to_timedelta([1, 2, 30], "h"), "y": [1, 2, 30]})
    assert gradrace.fit(frame).predict(write("x\n4:30:00\n1h 30m\n")) == pytest.approx([4.5, 1.5])


@pytest.mark.parametrize("name", [None, "when"])
def test_a_saved_index_is_neither_feature_nor_target(tmp_path, name):
    frame = pd.DataFrame({"x": [1.0, 5, 2], "y": [3.0, 1, 2]}, pd.Index([9, 4, 7], name=name))
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert ((found := read_table(path)).columns, found.target_name) == (("x",), "y")
    assert read_table(path, name or "__index_level_0__").target.tolist() == [9, 4, 7]


@pytest.mark.parametrize("form", ["pandas", "parquet", "csv"])
@pytest.mark.parametrize("zone", ["Europe/Oslo", "+05:30", "UTC"])
def test_an_instant_predicts_the_same_in_any_zone(tmp_path, zone, form):
    when = pd.date_range("2024-03-01", periods=300, freq="7h", tz="UTC")

    def source(zone):
        frame = pd.DataFrame({"when": when.tz_convert(zone), "y": np.sin(np.arange(300))})
        if form != "pandas":
            getattr(frame, f"to_{form}")(tmp_path / "table", index=False)
        return frame if form == "pandas" else tmp_path / "table"

    gradrace.fit(source(zone), l2=0).save(tmp_path / "model")
    expected = (model := gradrace.load(tmp_path / "model")).predict(source(zone))
    for other in ("America/New_York", "-03:30"):
        assert model.predict(source(other)) == pytest.approx(expected, abs=1e-9)
    if zone == "+05:30" or form != "csv":
        local = pd.DataFrame({"when": when.tz_convert(zone).tz_localize(None)})
        assert model.predict(local) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("years", [(1955, 1985), (1968, 1970), (1990, 2024), (2020, 2045)])
def test_two_digit_years_stay_together(table, years):
    days = [dt.date(year, 3, 25) for year in range(years[0], years[1] + 1)]
    since = [(day - dt.date(1970, 1, 1)).days for day in days]
    model = gradrace.fit(path := table([f"{day:%d/%m/%y}" for day in days], y=since))
    assert read_table(path).features[:, 0].tolist() == since
    assert model.predict(table([f"{days[0]:%d/%m/%y}"], file="new.csv")) == pytest.approx(since[:1])


ROWS = [f"r{n},{n},{n * n % 7},{2 * n + 3 * (n * n % 7) + 5}" for n in range(8)]
HEADER = "name,a,b,y"
LAYOUTS = {
    "footnotes": [HEADER, *ROWS, "注：金额按元计。", "来源：自编示例"],
    "padded footnotes": [HEADER, *ROWS, ",,,", "Source: a survey,,,", "All sums are in euros,,,"],
    "a footnote with commas": [HEADER, *ROWS, "", "Source: Bureau, 2024", "(8 rows)"],
    "a repeated header": [HEADER, *ROWS[:4], "", HEADER, *ROWS[4:]],
    "printed pages": ["Sales", HEADER, ",kg,m,$", *ROWS[:4], "Sales", HEADER, ",kg,m,$", *ROWS[4:]],
    "units": [HEADER, ",-,-,$", *ROWS],
    "names in two languages": [HEADER, "名称,长度,宽度,价格", *ROWS],
    "sqlcmd": [HEADER, "----,-,-,-", *ROWS, "", "(8 rows affected)"],
    "mysql": [
        line if "+" in line else f"| {line.replace(',', ' | ')} |"
        for line in ["+--+--+", HEADER, "+--+--+", *ROWS, "+--+--+", "8 rows in set (0.00 sec)"]
    ],
    "scaled units": [HEADER, ",1000 t,1/s,万元", *ROWS],
    "row names": ["a,b,y", *ROWS],
    "stray quotes": [HEADER, ROWS[0], '"' + ROWS[1], *ROWS[2:6], 'r6"' + ROWS[6][2:], ROWS[7]],
}


@pytest.mark.parametrize("block", [60, 10**6])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fit_and_predict_see_the_same_rows(write, monkeypatch, layout, block):
    monkeypatch.setattr("gradrace.tables.formats.text.BLOCK_CHARACTERS", block)
    model = gradrace.fit(path := write("\n".join(LAYOUTS[layout])))
    assert (model.rows, model.coef) == (8, pytest.approx({"a": 2, "b": 3}))
    clean = gradrace.fit(write("\n".join([HEADER, *ROWS]), "clean.csv"))
    assert quietly(clean.predict, path) == pytest.approx([int(r.split(",")[3]) for r in ROWS])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, *ROWS, "Total,28,14,138"], "Line 10 .* sums up"),
        ([HEADER, *ROWS, "Total,28,14,138", "Source: us"], "Line 10 .* sums up"),
        ([HEADER, *ROWS, ",28,14,138"], "Line 10 sums up"),
        ([HEADER, "总  计,28,14,138", *ROWS], "Line 2 .* sums up the rows below"),
        ([HEADER, "全国,29,2,141", *ROWS], "Line 2 .* sums up the rows below"),
        ([HEADER, *ROWS, "r7"], "Line 10 has 1 cell"),
        ([HEADER, *ROWS[:4], "小计,6,7,53", *ROWS[4:]], "Line 6 .* sums up"),
        ([HEADER, *ROWS[:4], "", "South,,,", "name,b,a,y", *ROWS[4:]], "second table .* line 7"),
        ([HEADER, *ROWS, "合计,138"], "Line 10 .* is a total"),
        ([HEADER, *ROWS[:4], "East total,53", *ROWS[4:]], "Line 6 .* is a total"),
        ([HEADER, *ROWS[:4], "town,p,q,r", *ROWS[4:]], "second table begins at line 6"),
        ([HEADER, *ROWS, "", "town,size", "Oslo,3"], "second table begins at line 11"),
    ],
)
def test_fit_and_predict_refuse_the_same_rows(write, lines, message):
    model, path = gradrace.fit(write("\n".join([HEADER, *ROWS]))), write("\n".join(lines), "b.csv")
    for work in (gradrace.fit, model.predict):
        with pytest.raises(gradrace.InputError, match=message):
            work(path)


def test_a_last_row_with_few_cells_filled_is_still_predicted(write):
    model = gradrace.fit(write("grade,y\n" + "average,1\ngood,2.5\npoor,0\n" * 3))
    assert model.predict(write("grade,y\ngood,\naverage,\n")) == pytest.approx([2.5, 1])
    words = gradrace.fit(write("text,y\n" + "so good,a\nnote: bad,b\n" * 3), text="text")
    assert words.predict(write("text,y\nso good,\nNote: bad,\n")).tolist() == ["a", "b"]


def test_what_predict_passes_over_is_said_and_no_title_is_saved(write, tmp_path):
    path = write("\n".join(["Confidential", HEADER, ",kg,m,$", *ROWS, "Source: secret"]))
    gradrace.fit(path).save(saved := tmp_path / "a.model")
    assert not re.search(rb"Confidential|secret", saved.read_bytes())
    result = command("predict", saved, path)
    assert result.stdout.count("\n") == 9
    assert "Skipped line 1 and 1 more line above" in result.stderr and "line 12" in result.stderr


@pytest.mark.parametrize("target", [None, "2023", 2023])
def test_years_as_names_in_any_order(write, target):
    found = read_table(
        write("地区,2023,2022,2021\n甲,14,13,12\n乙,23,22,21\n丙,43,37,31\n"), target
    )
    assert {found.target_name, *found.columns} == {"2023", "2022", "2021"}


def test_messages_without_a_header(write):
    lines = "ok\tlunch is ready\njunk\tclaim your prize\nok\tthe bus is late\njunk\tcheap loans\n"
    model = gradrace.fit(path := write(lines), target=1, text=2)
    assert model.predict(path).tolist() == ["ok", "junk"] * 2


@pytest.mark.parametrize("upper", ["站点,上午,,下午,", "站点,上午,上午,下午,下午"])
def test_a_header_of_two_rows(write, upper):
    rows = [f"s{n},{n},{n * n},{n % 3},{n + 0.5}" for n in range(6)]
    model = gradrace.fit(path := write("\n".join([upper, ",最低,最高,最低,最高", *rows])))
    assert [*model.coef, model.target] == ["上午 最低", "上午 最高", "下午 最低", "下午 最高"]
    assert quietly(model.predict, path) == pytest.approx(np.arange(6) + 0.5)


def test_blank_lines_take_no_memory(write):
    import tracemalloc

    path = write("\n" * 5_000_000 + "x,y\n1,2\n" + "\n" * 40_000_000 + "2,5\n3,6\n")
    tracemalloc.start()
    rows = len(read_table(path).target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 3 and peak < 250e6


def test_a_shuffled_dask_frame_is_loaded_once():
    import dask.dataframe

    loads = []

    def load(number):
        loads.append(number)
        return pd.DataFrame({"x": (x := np.arange(9.0) + 9 * number), "y": 2 * x})

    frame = dask.dataframe.from_map(load, range(12), meta=load(0)).shuffle(
        "x", shuffle_method="tasks"
    )
    found = read_table(frame)
    assert len(loads) == 13 and sorted(found.target) == list(range(0, 216, 2))


@pytest.mark.parametrize("header", ["title,views,likes\n", ""])
@pytest.mark.parametrize("top", ["1.2万,3万", "12.0k,30.0k"])
def test_the_largest_amounts_at_the_top_are_no_captions(write, header, top):
    found = read_table(write(f"{header}t,{top}\n" + "".join(f"t{n},{n},{n}\n" for n in range(9))))
    assert (len(found.target), found.features[0, 0], found.target[0]) == (10, 12e3, 3e4)


def test_a_first_row_of_values_is_never_skipped(write):
    assert read_table(write("\n".join([HEADER, "r,1k,2k,3k", *ROWS]))).target[0] == 3000
    with pytest.raises(gradrace.InputError, match="Line 2, column 'a'"):
        read_table(write("\n".join([HEADER, "r,<1,<2,<3", *ROWS])))


def test_a_word_like_total_after_a_name_is_data(write):
    model = gradrace.fit(write("\n".join([HEADER, *ROWS])))
    assert model.predict(write("name,a,b,mood\np,1,1,Good\nq,2,1,Average\n")) == pytest.approx(
        [10, 12]
    )


@pytest.mark.parametrize("other", ["small, dark", "far\nand loud"])
def test_a_list_in_a_review_is_no_rows(write, other):
    reviews = ["好\n1,位置好\n2,干净", other, "不错", "差"] * 3
    frame = pd.DataFrame({"label": [1, 0] * 6, "review": reviews})
    model = gradrace.fit(path := write(frame.to_csv(index=False)), target="label", text="review")
    assert model.rows == 12 and quietly(model.predict, path).tolist() == [1, 0] * 6


def test_a_quotation_mark_taken_for_text_is_noted(write):
    notes = gradrace.fit(write("\n".join(LAYOUTS["stray quotes"]))).notes
    assert "Took as plain text a quotation mark in line 3." in notes


@pytest.mark.parametrize(
    "levels",
    [
        "10.0.0.1|10.0.0.2",
        "1.0.0|1.2.1",
        "1,2,3|1,3,4",
        "$|$$",
        "$0-$10k|$10k-$20k",
        "(1)|(2)",
        "'000001|'600519",
        "08:00-09:00|14:00-15:00",
    ],
)
def test_digits_and_marks_that_are_no_amounts_are_categories(table, levels):
    names = levels.split("|")
    assert read_table(table(names * 3)).columns == tuple(f"x={own}" for own in names)


@pytest.mark.parametrize(
    "spell",
    [
        "192.168.0.{}".format,
        "138 0013 80{:02}".format,
        lambda n: f"110101199001{n:02}001" + "X123456789"[n % 10],
    ],
)
def test_addresses_and_card_numbers_are_identifiers(write, spell):
    rows = "".join(f'"{spell(n)}",{n % 7},{n}.5\n' for n in range(30))
    assert read_table(write(f"who,x,y\n{rows}")).columns == ("x",)


def test_a_bare_number_where_training_had_a_multiplier_throughout_is_noted(table, tmp_path):
    gradrace.fit(table(["1万元", "2万元", "3.5万元"], y=[1, 2, 3.5])).save(tmp_path / "model")
    model = gradrace.load(tmp_path / "model")
    with pytest.warns(UserWarning, match="Took 5 as 5, and not as 5万"):
        assert model.predict(table(["300"], file="new.csv")) == pytest.approx([0.03])
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert model.predict(table(["3万", "300元"], file="new.csv")) == pytest.approx([3, 0.03])


@pytest.mark.parametrize(
    "form",
    [
        "2024年3月{}日 15时04分",
        "2024年3月{}日15时04分00秒",
        "2024年3月{}日15:04",
        "2024/3/{} 下午 3:04:00",
        "2024/3/{} 星期二 15:04",
        "2024年3月{}日(周二) 下午3:04",
        "{:02}MAR2024:15:04:00",
    ],
)
def test_times_as_chinese_windows_and_sas_write_them(table, form):
    found = read_table(table([form.format(day) for day in (5, 12, 19)]))
    assert found.features[:, 0] == pytest.approx(np.array([0, 7, 14]) + 19787 + 904 / 1440, 1e-10)


@pytest.mark.parametrize(
    ("text", "width"),
    [
        ("hello there", 1),
        ("hello, there", 1),
        ("win 500\nsee you soon\nok, at 5", 1),
        ("好吃，下次再来\n太慢了，差评", 1),
        ("ok\thello, there", 2),
        ("1,hello there", 2),
        ('ok,"hello, there"\njunk,win\nok,bye', 2),
        ("好吃,下次再来", None),
    ],
)
def test_new_messages_may_come_without_their_labels(write, text, width):
    opened = open_table(
        write(text), Options.of("fit", {}), Hints(headerless=True, lone_text=True), []
    )
    if width is None:
        with pytest.raises(gradrace.InputError, match="--delimiter tab"), opened:
            pass
        return
    with opened as found:
        rows = sum(len(part.lines) for part in found.parts([], [0]))
        assert (found.width, rows) == (width, text.count("\n") + 1)


@pytest.mark.parametrize("role", ["weight", "count"])
def test_a_validation_file_needs_no_weights(write, role):
    rows = [f"{x},{2 * x + x % 3}" for x in range(12)]
    training = write("x,y,w\n" + "".join(f"{row},{at % 4 + 1}\n" for at, row in enumerate(rows)))
    bare = write("x,y\n" + "\n".join(rows), "bare.csv")
    ones = write("x,y,w\n" + "".join(f"{row},1\n" for row in rows), "ones.csv")
    fits = [
        gradrace.fit(training, target="y", validation=path, **{role: "w"}) for path in (bare, ones)
    ]
    assert fits[0].validation_loss == pytest.approx(fits[1].validation_loss)
    assert "Found no 'w'" in " ".join(fits[0].notes)


@pytest.mark.parametrize("cells", [["7 kg", "9 kg"], ["Smith, Ann", "Lee, Bo"]])
def test_one_quoted_column_of_new_rows_is_not_split(write, cells):
    model = gradrace.fit(write('"{}",1\n"{}",3\n'.format(*cells) * 4), l2=0, header="none")
    new = write('"{}"\n"{}"\n'.format(*cells), "new.csv")
    assert model.predict(new) == pytest.approx([1, 3], abs=1e-3)
