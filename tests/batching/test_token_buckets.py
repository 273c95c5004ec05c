import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from snugfit.batching import Cost
from snugfit.batching.token_buckets import ROOM, Buckets, Size

ROW = st.tuples(st.integers(1, 70), st.integers(1, 70))
BATCHES = st.lists(st.lists(ROW, min_size=1, max_size=20), min_size=1, max_size=12)
SHORT = st.lists(st.lists(st.tuples(st.integers(1, 3), st.just(1)), min_size=1, max_size=20), min_size=1, max_size=12)


def sizes_of(batches):
    arrays = [np.array(rows) for rows in batches]
    return [Size.of(rows, int(rows[:, 1].sum() + 1) // 2) for rows in arrays], tuple(np.concatenate(arrays).max(0))


@given(BATCHES | SHORT, st.integers(1, 4))
def test_the_buckets_hold_every_sample(batches, most):
    sizes, longest = sizes_of(batches)
    buckets = Buckets.plan(sizes, Cost(0.2, 0.01), 1e9, longest, most, rounds=False)
    assert len(buckets.sizes) <= most
    for size in sizes:
        bucket = buckets.choose(size, 1e9)
        assert bucket.holds(size)
        assert bucket.lengths <= longest
        assert bucket.targets <= bucket.tokens[-1]


@given(BATCHES | SHORT)
def test_an_unplanned_size_is_rounded_up_or_left_out(batches):
    sizes, longest = sizes_of(batches)
    for size in sizes:
        assert Buckets((), Cost(), longest, rounds=True).choose(size, 1e9).holds(size)
        assert Buckets((), Cost(), longest).choose(size, 1e9) is None


def test_filler_is_a_small_part_of_typical_steps():
    lengths = np.random.default_rng(0).lognormal(3.2, 0.5, (500, 32, 1)).astype(int).clip(3, 128)
    sizes = [Size.of(step) for step in lengths]
    buckets = Buckets.plan(sizes, Cost(), 2000, (128,), 4, rounds=False)
    assert sum(buckets.choose(size, 2000).tokens[0] for size in sizes) < 1.1 * lengths.sum()


def test_no_bucket_goes_far_past_the_limit():
    sizes = [Size.of(np.full((rows, 1), length)) for rows, length in [(2, 100), (50, 4)] * 20]
    cost = Cost(padded=1)
    assert not Buckets.plan(sizes, cost, 200, (100,), 1, rounds=False).sizes
    assert all(size.cost(cost) <= ROOM * 400 for size in Buckets.plan(sizes, cost, 400, (100,), 2, rounds=False).sizes)
