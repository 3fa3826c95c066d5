"""Text as a bag of hashed terms: words, and pairs of words that follow each other.

In scripts without spaces, such as Chinese, each character is a word. Models depend on every detail.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.kernels.threads import StopFlag, run_all

# Weighted terms have more buckets, of which the rarest are left out in a large corpus.
BUCKETS, WEIGHTED_BUCKETS = 2**18, 2**22
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_LETTERS = rf"[\w&&[^{_UNSPACED}]]+"
_WORD = rf"[{_UNSPACED}]|{_LETTERS}(?:'{_LETTERS})?"
_MIX = np.uint64(0x9E3779B97F4A7C15)
_CHARACTERS_AT_ONCE, _CHARACTERS_TO_NAME_FROM = 2**21, 2**23
# A rarer term is never spelled out in a model: it could be someone's name or number.
_FEWEST_ROWS_TO_NAME = 5
_FEWEST_WORDS_IN_PROSE = 5


@dataclass(frozen=True)
class _Terms:
    """Each occurrence of a term: its row, its bucket, and its words' places in `words`.

    A term of one word has -1 as its second.
    """

    rows: NDArray[Any]
    buckets: NDArray[Any]
    firsts: NDArray[Any]
    seconds: NDArray[Any]
    words: list[str]

    @classmethod
    def of(cls, texts: pl.Series, buckets: int) -> _Terms:
        """Finds the texts' terms, and hashes each into one of so many buckets."""
        plain = texts.str.normalize("NFKC").str.to_lowercase().str.replace_all("’", "'")
        found = plain.str.extract_all(_WORD)
        rows = np.repeat(np.arange(len(texts)), found.list.len().to_numpy())
        flat = found.explode(empty_as_null=False)
        words = flat.unique(maintain_order=True)
        codes = flat.cast(pl.Enum(words)).to_physical().to_numpy().astype(np.int64)
        hashes = np.array([zlib.crc32(word.encode()) for word in words.to_list()], np.uint64)[codes]
        pairs = np.flatnonzero(rows[1:] == rows[:-1])
        keys = np.append(hashes, (hashes[pairs] + np.uint64(1)) * _MIX + hashes[pairs + 1])
        keys = (keys ^ (keys >> np.uint64(32))) * _MIX
        return cls(
            np.append(rows, rows[pairs]),
            (keys >> np.uint64(65 - buckets.bit_length())).astype(np.int64),
            np.append(codes, codes[pairs]),
            np.append(np.full(len(codes), -1), codes[pairs + 1]),
            words.to_list(),
        )


@dataclass(frozen=True, eq=False)
class Bag:
    """A column of texts, whose terms are counted when they are first needed."""

    texts: pl.Series
    # Terms are weighted by TF-IDF. Otherwise a term only is or is not there.
    weighted: bool = False

    @property
    def buckets(self) -> int:
        return WEIGHTED_BUCKETS if self.weighted else BUCKETS

    @cached_property
    def counts(self) -> Any:
        """How often each text has a term of each bucket. Unless weighted, that is at most 1."""
        from scipy.sparse import csr_array, vstack

        width = self.buckets

        def counted(texts: pl.Series, _: StopFlag) -> Any:
            terms = _Terms.of(texts, width)
            keys, counts = np.unique(terms.rows * width + terms.buckets, return_counts=True)
            rows, buckets = np.divmod(keys, width)
            starts = np.searchsorted(rows, np.arange(len(texts) + 1)).astype(np.int32)
            counts = counts.clip(max=127 if self.weighted else 1).astype(np.int8)
            return csr_array((counts, buckets.astype(np.int32), starts), (len(texts), width))

        tasks = [partial(counted, texts) for texts in self._slices()]
        return vstack(run_all(tasks), format="csr") if tasks[1:] else run_all(tasks, effort=0)[0]

    @cached_property
    def names(self) -> dict[int, str]:
        """A name for each bucket that one common term mostly fills, going by a sample."""
        every = int(self.texts.str.len_chars().sum()) // _CHARACTERS_TO_NAME_FROM + 1
        texts = self.texts.gather_every(every)
        terms = _Terms.of(texts, self.buckets)
        keys = terms.firsts * (len(terms.words) + 1) + terms.seconds + 1
        distinct, kinds = np.unique(keys, return_inverse=True)
        # Any occurrence will do, and the first would take a slower sort.
        examples = np.empty_like(distinct)
        examples[kinds] = np.arange(len(kinds))
        rows = np.bincount(_distinct(kinds * len(texts) + terms.rows) // len(texts))
        buckets = terms.buckets[examples]
        named = (rows >= _FEWEST_ROWS_TO_NAME) & (2 * rows > np.bincount(buckets, rows)[buckets])
        spelled = {}
        for at in examples[named].tolist():
            words = [
                terms.words[word] for word in (terms.firsts[at], terms.seconds[at]) if word >= 0
            ]
            unspaced = all(len(word) == 1 and word >= "\u0e00" for word in words)
            spelled[int(terms.buckets[at])] = ("" if unspaced else " ").join(words)
        return spelled

    def _slices(self) -> list[pl.Series]:
        if len(self.texts) == 1:
            return [self.texts]
        shares = self.texts.str.len_chars().to_numpy().cumsum() // _CHARACTERS_AT_ONCE
        ends = [0, *(np.flatnonzero(np.diff(shares)) + 1).tolist(), len(self.texts)]
        return [self.texts[first:end] for first, end in pairwise(ends)]


def tf_idf(counts: Any, rarities: NDArray[np.float64]) -> Any:
    """Returns 1 plus each count's logarithm, times its term's rarity, in rows of length 1."""
    values = (1 + np.log(counts.data, dtype=np.float64)) * rarities[counts.indices]
    rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    values /= np.sqrt(np.bincount(rows, values**2))[rows]
    return type(counts)((values, counts.indices, counts.indptr), counts.shape)


def is_prose(cells: Sequence[str]) -> bool:
    """Returns whether the cells have several words each."""
    sample = pl.Series(cells[:: len(cells) // 200 + 1], dtype=pl.String)
    return sample.str.count_matches(_WORD).sum() > _FEWEST_WORDS_IN_PROSE * len(sample)


def _distinct(keys: NDArray[Any]) -> NDArray[Any]:
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) > 0]
