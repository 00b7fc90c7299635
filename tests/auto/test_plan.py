"""The plan is a pure function of the table's size and the time."""

import math

import numpy as np
import pytest

from jaxkern.auto.plan import ROUND, make_plan


def sizes(seed):
    random = np.random.default_rng(seed)
    rows, width = int(10 ** random.uniform(0.3, 7)), int(10 ** random.uniform(0, 4))
    return rows, width, int(random.choice([0, 2, 10, 500]))


@pytest.mark.parametrize("seed", range(20))
def test_more_time_never_buys_less_and_is_not_exceeded(seed):
    rows, *shape = sizes(seed)
    least = make_plan(rows, *shape, 0, False)
    before = least.seconds(*shape)
    for seconds in np.geomspace(0.1, 1e6, 30):
        plan = make_plan(rows, *shape, seconds, False)
        assert plan == least or plan.seconds(*shape) < seconds
        assert plan.seconds(*shape) >= before
        assert (plan.pairs >= 1, plan.steps % ROUND, plan.rows <= rows) == (True, 0, True)
        before = plan.seconds(*shape)


@pytest.mark.parametrize("seed", range(20))
def test_the_default_fits_all_rows_and_ample_time_buys_more(seed):
    rows, *shape = sizes(seed)
    default = make_plan(rows, *shape, math.inf, False)
    ample = make_plan(rows, *shape, 20 * default.seconds(*shape), False)
    assert default.rows == ample.rows == rows
    assert ample.pairs > default.pairs
    assert ample.steps > default.steps
