"""Kernels on symbols, which are only ever equal or not: categories, and the letters of sequences.

In a sequence, a negative number is padding and matches nothing.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, Points, ScaledInput, Validity
from jaxkern.kernels.distance import fold, inner
from jaxkern.kernels.domains import Value
from jaxkern.kernels.parameters import parameter, whole_number

# The most kinds of k-mer that are counted. Beyond that, sequences are compared place by place.
_MOST_KINDS = 2**14


class OnTokens(Kernel):
    """A kernel that compares values for equality."""

    declared: ClassVar[Validity] = Validity.PSD
    takes_text: ClassVar[bool] = True
    needs_exact_integers: ClassVar[bool] = True

    def spread(self, X: Float[Array, "n d"], share: Float[Array, " n"]) -> Float[Array, " d"]:
        """Symbols have no units, so a weight that is left to the data starts at one."""
        return X.__array_namespace__().full(X.shape[1], 1 / X.shape[1], X.dtype)


class Hamming(OnTokens, ScaledInput):
    """`exp(−mean(gamma·[a ≠ b]))` over the columns, each of which has its own weight `gamma`.

    Examples:
        >>> import jaxkern as jk
        >>> round(float(jk.Hamming([4.0, 0.5])([7, 1], [7, 3])), 4)  # exp(−0.25)
        0.7788
    """

    gamma: Value = parameter(1.0, power=-2, per_feature=True)
    per_feature: bool = eqx.field(static=True, default=True, kw_only=True)

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.exp(-jnp.mean(jnp.where(x != z, self.each("gamma", len(x)), 0)))

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        weights = self.each("gamma", A.shape[1]) / A.shape[1]
        return jnp.exp(
            -fold(lambda total, a, b, w: total + jnp.where(a != b, w, 0), 0, A, B, weights)
        )


class WeightedDegree(OnTokens, ScaledInput):
    """The substrings of up to `degree` letters that two sequences have at the same place.

    One of `k` letters that starts at place `i` counts `weights[i]·2(degree − k + 1) /
    (degree·(degree + 1))` (Rätsch and Sonnenburg, 2004).

    Examples:
        >>> import jaxkern as jk
        >>> round(float(jk.gram(jk.WeightedDegree(2), ["ACGT"], ["ACCT"])[0, 0]), 4)  # 3·⅔ + ⅓
        2.3333
    """

    degree: int = eqx.field(static=True, default=3)
    weights: Value = parameter(1.0, power=-2, per_feature=True)
    per_feature: bool = eqx.field(static=True, default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "degree", whole_number("WeightedDegree's degree", self.degree, 1))

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        weights, same = self.each("weights", len(x)), (x == z) & (x >= 0)
        total, run = jnp.zeros_like(x), jnp.ones_like(same)
        for k in range(min(self.degree, len(x))):
            run &= jnp.pad(same[k:], (0, k))
            total += jnp.where(run, weights * (self.degree - k), 0)
        return total.sum() * 2 / (self.degree * (self.degree + 1))


class Spectrum(OnTokens):
    """The pairs of equal substrings of `k` letters, wherever they are (Leslie and others, 2002).

    Attributes:
        alphabet: The letters, as text or numbers. Any others count as one more letter. With an
            alphabet, values come from a matrix product of counts. A fit takes it from its rows.

    Examples:
        >>> import jaxkern as jk
        >>> jk.gram(jk.Spectrum(2), ["banana"], ["ananas", "nab"]).tolist()
        [[8.0, 2.0]]
    """

    k: int = eqx.field(static=True, default=3)
    alphabet: Any = eqx.field(static=True, default=None)
    any_length: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "k", whole_number("Spectrum's k", self.k, 1))
        if self.alphabet is not None:
            letters = (ord(each) if isinstance(each, str) else int(each) for each in self.alphabet)
            object.__setattr__(self, "alphabet", tuple(sorted(set(letters))))

    def settled(self, X: Float[np.ndarray, "n d"]) -> Kernel:
        if self.alphabet is not None:
            return self
        letters = np.unique(X[X >= 0])
        few = (len(letters) + 1) ** self.k <= _MOST_KINDS and (letters % 1 == 0).all()
        return self.replace(alphabet=tuple(map(int, letters))) if few else self

    def evaluate(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self._by_places(self._letters(x[None]), self._letters(z[None]))[0, 0]

    def prepare(self, X: Float[Array, "n d"], origin: Float[Array, " d"]) -> Points:
        letters = self._letters(X)
        if not self._kinds:
            return letters
        windows, base = self._windows(letters).astype(jnp.int32), len(self.alphabet) + 1
        kinds = jnp.sum(windows * base ** np.arange(self.k, dtype=np.int32)[None, None], axis=2)
        whole = (windows >= 0).all(axis=2).astype(X.dtype)
        count = jax.vmap(lambda at, add: jnp.zeros(self._kinds, X.dtype).at[at].add(add))
        return count(kinds.clip(0), whole)

    def block(self, A: Points, B: Points) -> Float[Array, "a b"]:
        return inner(A, B) if self._kinds else self._by_places(A, B)

    @property
    def pairwise(self) -> bool:
        return not self._kinds

    @property
    def _kinds(self) -> int:
        """The number of possible k-mers, or zero if it is unknown or too large to count each."""
        kinds = 0 if self.alphabet is None else (len(self.alphabet) + 1) ** self.k
        return kinds if kinds <= _MOST_KINDS else 0

    def _letters(self, X: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """The tokens, numbered from zero if there is an alphabet."""
        X = lax.stop_gradient(X)
        if not self.alphabet:
            return X if self.alphabet is None else jnp.where(X < 0, X, 0)
        alphabet = jnp.asarray(self.alphabet, X.dtype)
        places = jnp.searchsorted(alphabet, X)
        known = alphabet[places.clip(max=len(alphabet) - 1)] == X
        return jnp.where(X < 0, X, jnp.where(known, places, len(alphabet)).astype(X.dtype))

    def _windows(self, X: Float[Array, "n d"]) -> Float[Array, "n d k"]:
        """The k-mer that starts at each place."""
        padded = jnp.pad(X, ((0, 0), (0, self.k - 1)), constant_values=-1)
        return padded[:, np.arange(X.shape[1])[:, None] + np.arange(self.k)]

    def _by_places(self, A: Float[Array, "a d"], B: Float[Array, "b d"]) -> Float[Array, "a b"]:
        others = self._windows(B)

        def add(total: Array, mine: Float[Array, "a k"]) -> tuple[Array, None]:
            same = jnp.ones((len(A), *B.shape), bool)
            for letter, theirs in zip(mine.T, jnp.moveaxis(others, 2, 0), strict=True):
                same &= (letter[:, None, None] == theirs[None]) & (theirs[None] >= 0)
            return total + same.sum(axis=2, dtype=A.dtype), None

        places = jnp.moveaxis(self._windows(A), 1, 0)
        return lax.scan(add, jnp.zeros((len(A), len(B)), A.dtype), places)[0]
