import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import cosine_similarity, rbf_kernel

import jaxkern as jk
from jaxkern.kernels.base import bind_columns
from jaxkern.kernels.gram import by_definition
from jaxkern.kernels.validity import examine

X = np.random.default_rng(0).normal(size=(8, 3))
TABLE = pd.DataFrame(X, columns=["age", "height", "weight"])


def test_flattening_keeps_precedence():
    two, three, four = map(jk.Constant, (2, 3, 4))
    assert (two + three * four)(0, 0) == 14
    assert ((two + three) * four)(0, 0) == 20


def test_a_wrapper_keeps_its_columns():
    k = jk.RBF(0.5)
    expected = 2 * rbf_kernel(X[:, :1], gamma=0.5) * rbf_kernel(X[:, 1:2], gamma=0.5)
    np.testing.assert_allclose(jk.gram((2 * k.on([0])) * k.on([1]), X), expected)


def test_powers_exponentials_and_numbers():
    kernel = sum([np.float64(3) * jk.Linear() ** 2, jk.Exp(jk.Linear() * 0.5), 1])
    np.testing.assert_allclose(jk.gram(kernel, X), 3 * (X @ X.T) ** 2 + np.exp(X @ X.T / 2) + 1)


def test_normalized_linear_is_the_cosine_even_at_the_origin():
    rows = np.vstack([np.zeros(3), X])
    kernel = jk.Normalized(jk.Linear())
    np.testing.assert_allclose(jk.gram(kernel, rows), cosine_similarity(rows), atol=1e-15)
    jk.check_contract(jk.Normalized(jk.Polynomial(c=0.0)), rows)


@pytest.mark.parametrize(
    "columns", [[1, 2], slice(1, 3), [False, True, True], [-2, -1], np.array([1, 2]), ["height", 2]]
)
def test_ways_to_choose_columns(columns):
    np.testing.assert_allclose(jk.gram(jk.Linear().on(columns), TABLE), X[:, 1:] @ X[:, 1:].T)


def test_names_are_found_among_the_columns_that_an_outer_choice_leaves():
    kernel = (jk.Gaussian().on("age") + jk.Linear()).on(TABLE.columns[[2, 0]])
    assert repr(bind_columns(kernel, TABLE.columns)) == "(Gaussian().on([1]) + Linear()).on([2, 0])"
    sigma = jk.parameters(jk.initialize(kernel, TABLE))["gaussian__sigma"]
    assert sigma == pytest.approx(X[:, 0].std() / np.sqrt(2))


def test_names_work_on_single_rows():
    assert jk.Linear().on("age")(TABLE.iloc[0], TABLE.iloc[1]) == pytest.approx(X[0, 0] * X[1, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.gram(jk.Linear().on([3]), X), "column 3, but the data has 3 columns"),
        (lambda: jk.gram(jk.Linear().on("age"), X), "no names"),
        (lambda: jk.gram(jk.Linear().on("Age"), TABLE), "'Age', but is given only 'age'"),
        (lambda: jk.gram(jk.Linear().on("age").on("height"), TABLE), "given only 'height'"),
        (lambda: jk.gram(jk.Linear(), TABLE, TABLE.iloc[:, ::-1]), "different columns"),
        (lambda: bind_columns(jk.Linear().on("a"), ["a", "a"]), "several columns"),
        (lambda: jk.gram(jk.Projected(jk.Linear().on("age"), X), TABLE), "no names"),
        (lambda: jk.Linear().on([]), "one or more"),
        (lambda: jk.Linear().on([0.5]), "numbers or names"),
        (lambda: -1 * jk.Linear(), "weight must be finite and not negative"),
        (lambda: jk.Linear() ** 0.5, "power must be an integer"),
        (lambda: jk.Linear() ** -1, "power must be an integer"),
    ],
)
def test_bad_expressions_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


LEAVES = [
    *(jk.Gaussian, jk.Laplace, jk.Matern, jk.RationalQuadratic, jk.Multiquadric, jk.Periodic),
    *(jk.Circular, jk.GCS, jk.Linear, jk.Polynomial, jk.Tanh, jk.Constant, jk.ANOVA, jk.Spline),
]


def random_kernel(rng, depth, width):
    def number():
        value = rng.uniform(0.3, 1.5)
        return rng.choice([float, float, jk.Fixed, lambda v: jk.Bounded(v, 0.1, 9)])(value)

    def part(width=width):
        return random_kernel(rng, depth - 1, width)

    if not depth:
        leaf = rng.choice(LEAVES)()
        return jk.with_parameters(leaf, {name: number() for name in jk.parameters(leaf)})
    choices = [
        lambda: part() + part() + 0.5,
        lambda: part() + part(),
        lambda: part() * part(),
        lambda: number() * part(),
        lambda: part() ** int(rng.integers(1, 4)),
        lambda: jk.Exp(0.5 * jk.Normalized(part())),
        lambda: part(2).on(rng.permutation(width)[:2]),
        lambda: jk.Projected(part(2), rng.normal(size=(2, width))),
    ]
    return rng.choice(choices)()


@pytest.mark.parametrize("seed", range(6))
def test_a_random_expression_agrees_with_its_definition_and_its_validity(seed):
    rng = np.random.default_rng(seed)
    kernel, rows = random_kernel(rng, 3, 3), rng.normal(size=(40, 3)) / 2
    expected = jax.jit(by_definition)(kernel, rows, rows)
    np.testing.assert_allclose(jk.gram(kernel, rows), expected, atol=1e-11 * abs(expected).max())
    report, declared = examine(np.asarray(expected), 1e-10), jk.validity(kernel, 3)
    assert report.symmetric
    assert report.psd or declared is not jk.Validity.PSD
    assert report.conditionally_psd or declared is not jk.Validity.CONDITIONALLY_PSD


def test_random_expressions_print_and_parse_back():
    rng = np.random.default_rng(0)
    for _ in range(100):
        kernel = random_kernel(rng, rng.integers(5), 3)
        assert eqx.tree_equal(jk.parse(repr(kernel)), kernel), kernel
