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
# Each size takes over a second to compile, which a short solve does not earn back.
_FIRST_GROWTH = 64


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
        if self._since is not None:
            before, violated, supported = self._since
            if rounds - before < _WINDOW:
                return
            # While support vectors are still being found, the violation says nothing.
            slow = violation > violated / 5 and n_support - supported <= self.size
            if n_free < 0.3 * self.size:
                self.level = max(self.level - 1, 0)
            elif slow and n_free > 0.75 * self.size and rounds >= _FIRST_GROWTH:
                self.level = min(self.level + 1, len(block_sizes(self.n_variables)) - 1)
        self._since = (rounds, violation, n_support)
