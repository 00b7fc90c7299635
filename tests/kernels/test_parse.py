import equinox as eqx
import pytest

import jaxkern as jk


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        (" Gaussian(per_feature=True) + Linear()\n", jk.Gaussian(per_feature=True) + jk.Linear()),
        ("RBF(2**-3) * 3 + 1/4", jk.RBF(0.125) * 3 + 0.25),
        ("Fixed(2) * Matern(Shared('w'), 1.5)", jk.Fixed(2) * jk.Matern(jk.Shared("w"), 1.5)),
        ("Linear().on(['größe (m)', \"it's\", -1])", jk.Linear().on(["größe (m)", "it's", -1])),
        ("(Linear() ** 2) ** 3", (jk.Linear() ** 2) ** 3),
        ("Gaussian((0.1, 1e-300))", jk.Gaussian([0.1, 1e-300])),
    ],
)
def test_reads_what_python_would_and_what_it_prints(text, kernel):
    assert eqx.tree_equal(jk.parse(text), kernel)
    assert eqx.tree_equal(jk.parse(repr(kernel)), kernel)


def test_a_long_sum_is_not_nesting():
    assert len(jk.parse(" + ".join(f"RBF().on([{k}])" for k in range(150))).terms) == 150


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Cannot read"),
        ("Gaussian(", "Cannot read"),
        ("Gaussian()\0", "null"),
        ("Gaussian", r"write Gaussian\(\)"),
        ("gausian()", "Did you mean Gaussian"),
        ("Gaussian(gamma=1)", "no argument 'gamma'. It has: .*sigma"),
        ("Gaussian(marks=1)", "no argument 'marks'"),
        ("Gaussian(1, 2)", "Cannot build"),
        ("Gaussian('1')", "must be a number"),
        ("Gaussian(Linear())", "must be a number"),
        ("Gaussian(per_feature='no')", "True or False"),
        ("Gaussian(1e999)", "finite"),
        ("Exp(2)", "takes a kernel"),
        ("Gaussian() - Linear()", "difference"),
        ("2.5", "no kernel"),
        ("Function(1)", "Build it in Python"),
        ("RBF(Shared('w', 1)) + RBF(Shared('w', 2))", "different values"),
        ("print('run')", "no kernel 'print'"),
        ("Gaussian().__class__", "cannot hold"),
        ("Gaussian().replace(sigma=-1)", "cannot hold"),
        ("Gaussian(**{'sigma': 1})", "cannot hold"),
        ("Gaussian([k for k in (1, 2)])", "cannot hold"),
        ("Gaussian([1] * 1000000000000)", "does not apply"),
        ("Gaussian(9**9**9**9)", "Cannot build"),
        ("Linear() ** 1000000000000", "from 1 to 1000"),
        ("Polynomial(1000000000000)", "from 0 to 1000"),
        ("GCS(dim=1000000000000)", "from 1 to 100000"),
        ("Bessel(order=1e300)", "order must be"),
        ("Exp(" * 40 + "Linear()" + ")" * 40, "nested 32 deep"),
        ("Linear()" + " * 2" * 400, "nested 32 deep"),
        ("Linear()" + ".on([0])" * 40, "nested 32 deep"),
        ("-" * 100_000 + "1", "nested 32 deep"),
        ("(" * 1000 + "Linear()" + ")" * 1000, "too many nested"),
        ("1+" * 90_000 + "Linear()", "nested 32 deep|500 calls"),
        ("Linear() + " * 300 + "1", "500 calls"),
        (" " * 200_001, "200000 characters"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_bad_text_is_refused_with_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        jk.parse(text)


def test_a_users_class_cannot_take_over_a_name():
    impostor = type("Gaussian", (jk.Laplace,), {"__module__": __name__})
    assert type(jk.parse("Gaussian()")) is jk.Gaussian is not impostor
