"""Keys are no features, common levels are, and a streamed file is judged as a small one is."""

import numpy as np
import polars as pl
import pytest

import gradrace

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.parametrize(("rows", "memory"), [(100, None), (6000, "100KB")]),
]


@pytest.fixture
def saved(tmp_path):
    def saved(name="table.csv", **columns):
        pl.DataFrame(columns).write_csv(tmp_path / name)
        return tmp_path / name

    return saved


def reloaded(model, tmp_path):
    model.save(tmp_path / "model")
    return gradrace.load(tmp_path / "model")


def test_common_levels_survive_among_rare_ones(saved, tmp_path, rows, memory):
    x = np.random.default_rng(0).normal(size=rows)
    big = {0: "London", 1: "Leeds", 2: ""}
    city = [big.get(n % 10, f"town {n}") for n in range(rows)]
    effect = {"London": 20, "Leeds": 5, "": -4}
    y = x + [effect.get(name, 0) for name in city]
    model = reloaded(gradrace.fit(saved(city=city, x=x, y=y), memory=memory), tmp_path)
    levels = ["Leeds", "London", "(any other)", "(blank)"]
    assert list(model.coef) == [*(f"city={level}" for level in levels), "x"]
    new = saved("new.csv", city=["LONDON", "Leeds", "town 3", "Hull", ""], x=[1.0] * 5)
    assert model.predict(new) == pytest.approx([21, 6, 1, 1, -3], abs=1e-4)
    assert b"town 3" not in (tmp_path / "model").read_bytes()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("交易单号", lambda n: "3985700" if n % 5 < 2 else f"42{n**5:026}7"),
        ("reference", lambda n: "3985700" if n == 3 else f"{n + 1}{n**5:040}7"),
        ("order_id", lambda n: str(1000 + 7 * max(n, 1))),
    ],
)
def test_a_key_is_left_out_though_some_repeat(saved, name, key, rows, memory):
    x = np.arange(rows) % 7
    path = saved(**{name: list(map(key, range(rows)))}, x=x, y=2.5 * x)
    assert gradrace.fit(path, memory=memory).coef == pytest.approx({"x": 2.5})


def test_a_key_that_repeats_is_a_category(saved, rows, memory):
    shop = np.array([3, 17, 4000000])[np.arange(rows) % 3]
    model = gradrace.fit(saved(shop_id=shop, y=np.where(shop == 17, 9.5, 1)), memory=memory)
    assert model.predict(saved("new.csv", shop_id=[3, 17])) == pytest.approx([1, 9.5])


def test_nanoseconds_stay_a_quantity(saved, rows, memory):
    steps = np.arange(rows)
    path = saved(stamp=1_700_000_000_000_000_001 + steps * 10**13, y=steps / 2)
    assert gradrace.fit(path, memory=memory, l2=0).coef == pytest.approx(
        {"stamp": 5e-14}, abs=1e-19
    )


@pytest.mark.parametrize(("lowest", "means"), [(50, "nothing"), (1, "zero")])
def test_a_bare_zero_among_measures(saved, tmp_path, lowest, means, rows, memory):
    power = lowest + np.arange(rows) % 41
    cells = [f"{value} bhp" for value in power]
    cells[7] = "0"
    power = np.where(np.arange(rows) == 7, np.delete(power, 7).mean() if lowest > 1 else 0, power)
    model = gradrace.fit(saved(power=cells, y=3.0 * power), memory=memory, l2=0, task="regression")
    assert model.coef == pytest.approx({"power": 3}, rel=1e-4)
    found = reloaded(model, tmp_path).predict(saved("new.csv", power=["0", "60 bhp", "0 bhp"]))
    assert found == pytest.approx([3 * power[7], 180, 0], abs=0.2), f"0 means {means}"
