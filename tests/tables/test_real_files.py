import csv
import gzip

import numpy as np
import pytest
from helpers import read_table

MELON_TEXT = ["色泽", "根蒂", "敲声", "纹理", "脐部", "触感"]


@pytest.mark.parametrize(
    ("name", "target", "drop", "shape", "optimum"),
    [
        ("winequality-red.csv", "quality", [], (1599, 11), 0.4167672),
        ("boston_house_prices.csv", "medv", [], (506, 13), 21.89483),
        ("boston_house_prices.csv", None, [], (506, 13), 21.89483),
        ("housing.data", 14, [], (506, 13), 21.89483),
        ("housing.data", "14", [], (506, 13), 21.89483),
        ("AirQualityUCI.csv", "C6H6(GT)", ["Date", "Time"], (9357, 12), 1.296023),
    ],
)
def test_least_squares_reaches_the_known_optimum(data_dir, name, target, drop, shape, optimum):
    data = read_table(data_dir / name, target, drop)
    assert data.features.shape == shape
    design = np.column_stack([data.features, np.ones(len(data.target))])
    residuals = design @ np.linalg.lstsq(design, data.target)[0] - data.target
    assert np.mean(residuals**2) == pytest.approx(optimum, rel=1e-6)


def test_a_clean_file_needs_no_notes(data_dir):
    assert read_table(data_dir / "winequality-red.csv", "quality").notes == ()


def test_gzipped_digits_equal_numpys_reading(data_dir):
    data = read_table(data_dir / "mnist_5k.csv.gz", 785)
    with gzip.open(data_dir / "mnist_5k.csv.gz") as file:
        expected = np.loadtxt(file, delimiter=",")
    assert np.array_equal(np.column_stack([data.features, data.target]), expected)
    assert data.columns[:2] == ("1", "2")


def test_gbk_names_and_classes(data_dir):
    path = data_dir / "watermelon_gbk.csv"
    data = read_table(path, "好瓜", MELON_TEXT)
    rows = list(csv.reader(path.read_text("gbk").splitlines()))[1:]
    assert data.columns == ("密度", "含糖率")
    assert data.target.tolist() == [row[-1] for row in rows]
    assert data.features.tolist() == [[float(row[6]), float(row[7])] for row in rows]
    assert "gb18030" in data.notes[0]
