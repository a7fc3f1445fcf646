import numpy as np
import pytest

from farspan.data.pack import pack


def packed(sizes, length):
    """The pieces, checked against what every packing must satisfy, and the share of padding."""
    sizes = np.asarray(sizes, np.int64)
    starts = sizes.cumsum() - sizes
    rows, offsets, parts = pieces = pack(starts, sizes, length)
    order = offsets.argsort()
    assert np.array_equal(
        np.append(offsets[order], sizes.sum()), np.append(0, parts[order].cumsum())
    )  # each token once
    assert np.isin(starts, offsets).all()  # no piece spans two documents
    document = np.searchsorted(starts, offsets, "right") - 1
    assert ((parts == sizes[document]) | (sizes[document] > length)).all()
    filled = np.bincount(rows, parts)
    assert (np.diff(rows) >= 0).all() and parts.min() > 0 and filled.min() > 0 and filled.max() <= length
    return pieces, 1 - sizes.sum() / (len(filled) * length)


def test_no_tail_is_dropped():
    assert packed([10, 3, 1], 4)[1] == 1 - 14 / 16


def test_random_corpora_at_awkward_lengths():
    rng = np.random.default_rng(0)
    for _ in range(300):
        length = int(rng.integers(2, 100))
        sizes = rng.integers(1, rng.choice([4, length + 1, 3 * length]), rng.integers(1, 80))
        assert len(sizes) <= packed(sizes, length)[0].shape[1]


@pytest.mark.parametrize("length", [512, 16384, 2**20])
@pytest.mark.parametrize("shape", ["web", "books", "uniform"])
def test_padding_is_under_one_percent(shape, length):
    rng = np.random.default_rng(0)
    sizes = {
        "web": rng.lognormal(6.5, 1.2, 100_000) + 2,
        "books": rng.lognormal(11.5, 0.7, 1500),
        "uniform": rng.uniform(2, length, 20_000),
    }[shape]
    assert packed(sizes, length)[1] < 0.01


def test_long_documents_of_one_size_leave_no_padding():
    assert packed([1600] * 1000, 1000)[1] == 0


def test_rows_mix_sizes():
    (rows, _, sizes), _ = packed(np.random.default_rng(0).integers(50, 1000, 20_000), 16384)
    assert np.mean([np.ptp(sizes[rows == row]) > 300 for row in np.unique(rows)]) > 0.9


def test_offsets_beyond_32_bits():
    assert pack(np.array([2**31 + 5, 2**40]), np.array([3, 4]), 4)[1].tolist() == [2**40, 2**31 + 5]


@pytest.mark.parametrize("prefix", [1, 2])
def test_pieces_with_a_prefix_hold_every_other_token_once(prefix):
    rng = np.random.default_rng(0)
    for _ in range(200):
        length = int(rng.integers(prefix + 1, 60))
        sizes = prefix + rng.integers(rng.choice([1, length]), 3 * length, rng.integers(1, 40))
        starts = sizes.cumsum() - sizes
        rows, offsets, parts = pack(starts, sizes, length, prefix)
        bodies = np.concatenate([np.arange(at + prefix, at + size) for at, size in zip(offsets, parts, strict=True)])
        openings = (starts[:, None] + np.arange(prefix)).ravel()
        assert np.array_equal(np.sort(bodies), np.delete(np.arange(sizes.sum()), openings))
        assert parts.min() > prefix and np.bincount(rows, parts).max() <= length
    sizes = np.full(1000, 1600)
    assert pack(sizes.cumsum() - sizes, sizes, 1000, prefix)[0].max() < 1610
