"""How the host driver sizes its blocks and its compiled calls.

Every choice follows from counts, never from a clock, so a fit gives the same result each time.
"""

import dataclasses

import jax

from jaxkern.solver.rounds import block_sizes

# A compiled call ignores Ctrl-C, so it is kept to about this many seconds.
_CALL = 0.25
# Roughly how many times faster than two CPU cores a GPU does a round.
_ACCELERATION = 100
# Rounds over which progress is judged.
_WINDOW = 16


@dataclasses.dataclass
class Pace:
    """Blocks grow when progress is slow and more variables are free than a block holds.

    Such a problem is badly conditioned across blocks, and no work inside a small one helps.
    """

    n_variables: int
    n_rows: int
    n_features: int
    level: int = 0
    _since: tuple[int, float, int] | None = None

    @property
    def size(self) -> int:
        return block_sizes(self.n_variables)[self.level]

    @property
    def rounds_per_call(self) -> int:
        update = self.size * self.n_rows * (self.n_features + 40) * 1e-11
        seconds = update + 0.0025 * (self.size / 256) ** 2.3
        if jax.default_backend() != "cpu":
            seconds /= _ACCELERATION
        return max(1, min(_WINDOW, round(_CALL / seconds)))

    def observe(self, rounds: int, violation: float, n_free: int, n_support: int) -> None:
        """Take note of the state between two calls."""
        can_grow = self.level + 1 < len(block_sizes(self.n_variables))
        if self._since is None:
            # A warm start already shows how many variables are free.
            self.level += can_grow and n_free > 1.5 * self.size
        elif rounds - self._since[0] < _WINDOW:
            return
        elif n_free < 0.3 * self.size:
            self.level = max(self.level - 1, 0)
        else:
            # While support vectors are still being found, the violation says nothing.
            filling = n_support - self._since[2] > self.size
            slow = violation > self._since[1] / 5 and not filling
            self.level += can_grow and slow and n_free > 0.75 * self.size
        self._since = (rounds, violation, n_support)
