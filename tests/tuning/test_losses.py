import jax
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, huber
from sklearn import metrics

import jaxkern as jk
from jaxkern.tuning import losses
from jaxkern.tuning.losses import as_loss

random = np.random.default_rng(0)
LABELS = (random.random(2000) < 0.3).astype(int)
Y, WEIGHTS = 2.0 * LABELS - 1, random.uniform(0.5, 2, 2000)
VALUES = (1.3 * Y + random.normal(size=2000)).round(2)


def recall_at_90(labels, values, sample_weight):
    precision, recall, _ = metrics.precision_recall_curve(
        labels, values, sample_weight=sample_weight
    )
    return recall[precision >= 0.9].max()


def test_the_log_loss_is_scipys_minimum_over_the_slope():
    positives = LABELS.sum()
    targets = np.where(Y > 0, (positives + 1) / (positives + 2), 1 / (len(Y) - positives + 2))

    def at(slope):
        chance = expit(slope * VALUES)
        each = -targets * np.log(chance) - (1 - targets) * np.log1p(-chance)
        return np.average(each, weights=WEIGHTS)

    best, loss = minimize_scalar(at, bounds=(0, 5)).fun, jax.jit(losses.log_loss)
    for scale in (1e-9, 1.0, 1e9):
        assert loss(scale * VALUES, Y, WEIGHTS) == pytest.approx(best)
    for useless in (-VALUES, 0 * VALUES):
        assert loss(useless, Y, WEIGHTS) == pytest.approx(np.log(2))


def test_numpy_and_jax_agree_on_the_log_loss():
    value, gradient = jax.jit(jax.value_and_grad(losses.log_loss))(VALUES, Y, WEIGHTS)
    each, slope = losses.log_likelihood(VALUES, Y, WEIGHTS)
    assert np.average(each, weights=WEIGHTS) == pytest.approx(float(value))
    np.testing.assert_allclose(slope, gradient, atol=1e-12)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("robust", [True, False])
def test_the_likelihood_of_errors_has_the_slope_of_finite_differences(power, robust):
    def likelihood(errors):
        y = np.linspace(-0.7, 0.7, len(errors))
        return losses.error_likelihood(power, robust, y + errors, y, WEIGHTS)

    def mean(errors):
        return np.average(likelihood(errors)[0], weights=WEIGHTS)

    errors, step = VALUES + 0.001, 1e-6 * np.sin(np.arange(len(Y)))
    slope = likelihood(errors)[1]
    assert slope @ step == pytest.approx((mean(errors + step) - mean(errors - step)) / 2, rel=1e-4)


def test_the_huber_loss_is_scipys_beyond_the_fence_and_the_squared_error_within():
    y = np.linspace(-1, 1, 2000)
    assert losses.huber(y + 0.1 * VALUES, y, WEIGHTS) == pytest.approx(
        metrics.mean_squared_error(y + 0.1 * VALUES, y, sample_weight=WEIGHTS)
    )
    # Nine tenths of these targets lie within 0.9 of their median.
    expected = 2 * np.average(huber(3 * 0.9, 10 * VALUES), weights=WEIGHTS)
    assert losses.huber(y + 10 * VALUES, y, WEIGHTS) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("accuracy", metrics.accuracy_score),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
        ("f1", metrics.f1_score),
        ("roc_auc", metrics.roc_auc_score),
        (jk.recall_at_precision(0.9), recall_at_90),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_stand_in_is_smooth_and_near_scikit_learns_metric(name, theirs):
    found = as_loss(name, classifies=True)
    predicted = VALUES if found.ranks else (VALUES > 0).astype(int)
    expected = theirs(LABELS, predicted, sample_weight=WEIGHTS)
    assert found.metric(predicted, LABELS, WEIGHTS) == pytest.approx(expected)
    jitted = jax.jit(jax.value_and_grad(found.function))

    def compiled(*arguments):
        return jax.device_get(jitted(*arguments))

    loss, gradient = compiled(VALUES, Y, WEIGHTS)
    assert 1 - loss == pytest.approx(expected, abs=0.04)
    assert compiled(1e6 * VALUES, Y, WEIGHTS)[0] == pytest.approx(loss)
    step = 1e-6 * (Y + np.sin(np.arange(len(Y))))
    up, down = (compiled(VALUES + sign * step, Y, WEIGHTS)[0] for sign in (1, -1))
    assert gradient @ step == pytest.approx((up - down) / 2, rel=1e-3)
    assert up < down
    assert np.isfinite(compiled(0 * VALUES, Y, WEIGHTS)[1]).all()


@pytest.mark.parametrize(
    ("name", "theirs", "power"),
    [
        ("squared_error", metrics.root_mean_squared_error, 2),
        ("absolute_error", metrics.mean_absolute_error, 1),
    ],
)
def test_regression_losses_match_scikit_learn(name, theirs, power):
    found, expected = as_loss(name, classifies=False), theirs(Y, VALUES, sample_weight=WEIGHTS)
    assert found.metric(VALUES, Y, WEIGHTS) == pytest.approx(expected)
    assert jax.jit(found.function)(VALUES, Y, WEIGHTS) == pytest.approx(expected**power)


def test_a_loss_that_does_not_fit_the_task_is_refused():
    with pytest.raises(ValueError, match="for a regressor must be 'squared_error'"):
        as_loss("f1", classifies=False)
    with pytest.raises(ValueError, match="needs two classes, but there are 3"):
        as_loss("roc_auc", classifies=True, n_classes=3)
    with pytest.raises(ValueError, match="between 0 and 1"):
        jk.recall_at_precision(90)
