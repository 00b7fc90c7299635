"""How the host driver sizes its blocks and its compiled calls.

Every choice follows from counts, never from a clock, so a fit gives the same result each time.
"""

import dataclasses
import math
from typing import NamedTuple

import jax

from jaxkern.solver.rounds import block_sizes

# A compiled call ignores Ctrl-C, so it is kept to about this many seconds.
_CALL = 0.25
# Roughly how many times faster than two CPU cores a GPU does a round.
_ACCELERATION = 100
# The most rounds in a call, and those over which progress is judged at the first size.
_WINDOW = 8
# A size takes seconds to compile, which a solve does not earn back if it is short or nearly done.
# These count rounds at the first size.
_FIRST_GROWTH, _NEARLY_DONE = 16, 32
# The share of the free variables that a grown block holds. Fewer will be free at the end.
_HELD = 0.9
# A smaller block is taken again once the free variables fill no more than this share of it.
_ROOMY = 0.8


class Progress(NamedTuple):
    """The state of a solve between two calls."""

    rounds: int
    violation: float
    n_free: int
    n_support: int
    aided: bool


@dataclasses.dataclass
class Pace:
    """Blocks grow when progress is slow and more variables are free than a block holds.

    Such a problem is badly conditioned across blocks, and no work inside a small one helps.
    """

    n_variables: int
    n_rows: int
    n_features: int
    tol: float
    _since: Progress | None = None

    def __post_init__(self) -> None:
        self.size = block_sizes(self.n_variables)[0]

    @property
    def rounds_per_call(self) -> int:
        update = self.size * self.n_rows * (self.n_features + 40) * 1e-11
        seconds = update + 0.002 * (self.size / 256) ** 2.3
        if jax.default_backend() != "cpu":
            seconds /= _ACCELERATION
        return max(1, min(_WINDOW, round(_CALL / seconds)))

    def observe(self, now: Progress) -> None:
        """Choose the size of the next blocks."""
        sizes, before = block_sizes(self.n_variables), self._since
        # The violation cannot fall before every free variable has had its turn.
        sweep = 2 * now.n_free / self.size
        window = max(sweep, min(_WINDOW, 4096 // self.size))
        if before and now.rounds - before.rounds < window:
            return
        self._since = now

        def holding(count: float) -> int:
            return next((size for size in sizes if size >= count), sizes[-1])

        if before and now.rounds >= _FIRST_GROWTH and self._is_slow(before, now):
            self.size = max(self.size, holding(_HELD * now.n_free))
        self.size = min(self.size, holding(now.n_free / _ROOMY))

    def _is_slow(self, before: Progress, now: Progress) -> bool:
        rounds = now.rounds - before.rounds
        # While support vectors are still being found, the violation says nothing.
        if now.n_support - before.n_support > rounds * self.size / 4:
            return False
        # Blocks that need no aid are a sign of a well conditioned problem.
        if not now.aided and now.n_free < 4 * self.size:
            return False
        rate = math.log(before.violation / now.violation) / rounds
        return math.log(now.violation / self.tol) > rate * _NEARLY_DONE * 256 / self.size
