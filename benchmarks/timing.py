"""Timing of our code and of peers, in a process that can be stopped."""

import multiprocessing
import platform
import time
from importlib.metadata import version
from os import cpu_count

import numpy as np


def best_time(work, budget=1.5):
    """The shortest of up to five runs that fit in `budget` seconds, and the last result."""
    times = []
    while len(times) < 5 and sum(times) + min(times, default=0) <= budget:
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


class Worker:
    """A process that runs functions under a time limit, and is replaced when one overruns."""

    def __init__(self, warm_up):
        self.warm_up, self.pool = warm_up, None

    def run(self, cap, function, *arguments):
        """The function's result, or None after `cap` seconds. Starting up is not counted."""
        if self.pool is None:
            self.pool = multiprocessing.get_context("spawn").Pool(1)
            self.pool.apply(self.warm_up)
        try:
            return self.pool.apply_async(function, arguments).get(cap)
        except multiprocessing.TimeoutError:
            self.close()
            return None

    def close(self):
        if self.pool is not None:
            self.pool.terminate()
        self.pool = None


def geometric_mean(ratios):
    return float(np.exp(np.mean(np.log(ratios))))


def in_own_process(cap, function, *arguments):
    """`Worker.run` in a fresh process."""
    worker = Worker(int)
    try:
        return worker.run(cap, function, *arguments)
    finally:
        worker.close()


def describe_machine():
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "scikit-learn"))
    return f"{cpu_count()} cores, Python {platform.python_version()}, {versions}"
