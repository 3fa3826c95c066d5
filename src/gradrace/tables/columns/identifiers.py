"""Columns that name rows, and so say nothing of a new one."""

import re

import numpy as np
from numpy.typing import NDArray

_NAMES_A_KEY = re.compile(
    r"(?i:(^|[\W_])(id|uuid)$|^(phone|mobile).?(no|number)$)|[a-z]I[dD]$|([序编学工单证卡账机]号|号码)$"
)
# These may name a quantity too, such as the gas NO or the telephones sold.
_MAY_NAME_A_KEY = re.compile(
    r"(?i)(^|[\W_])key$|^(phone|mobile)$|^(index|idx|no|nr|row|rownames?|row.?(number|num)|#)\.?$"
    r"|^unnamed: \d+$|^(联系)?(手机|电话)$"
)
# Up to so many levels may be categories, however short the table is.
_FEW_LEVELS = 20
# A value that so many rows share, or such a share of them, is no coincidence.
_COMMON_ROWS, _COMMON_SHARE = 10, 0.1


def names_a_key(name: str) -> bool:
    return bool(_NAMES_A_KEY.search(name))


def may_name_a_key(name: str) -> bool:
    return names_a_key(name) or bool(_MAY_NAME_A_KEY.search(name))


def is_row_number(name: str, values: NDArray[np.float64]) -> bool:
    """Returns whether these are distinct whole numbers under a name such as id."""
    named = may_name_a_key(name)
    if not (named or (name[-2:].lower() == "id" and len(name) > len("rapid"))):
        return False
    values = values[~np.isnan(values)]
    if (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    # PASSENGERID is told from a word such as "liquid" by counting up.
    return named or (len(values) > 2 and bool((np.diff(values) == 1).all()))


def telling_levels(name: str, counts: NDArray[np.int64], most_distinct: float) -> NDArray[np.bool_]:
    """Returns which levels new rows are likely to have, given how many rows have each.

    All are, unless over `most_distinct` of the values differ. Then only the common ones are, such
    as a capital among villages. Among keys, a common value is a placeholder.
    """
    distinct, rows = np.count_nonzero(counts), int(counts.sum())
    if names_a_key(name):
        return np.full(len(counts), distinct <= max(rows / 2, 2))
    if distinct == rows > 2 or distinct > max(rows * most_distinct, _FEW_LEVELS):
        return np.asarray(counts >= np.clip(_COMMON_SHARE * rows, 2, _COMMON_ROWS))
    return np.ones(len(counts), bool)
