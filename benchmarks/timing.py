"""Interleaved timing, so that a change in the machine's load hits every contender alike."""

import statistics
import time

ROUNDS = 5


def race(contenders, seconds=0.12):
    """Milliseconds per call of each function: the best round's median.

    Each contender runs for about `seconds` in each of several rounds.
    """
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            # The thread pool of the one before spins for a while after its last job.
            time.sleep(0.03)
            times, deadline = [], time.perf_counter() + seconds
            while not times or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], 1e3 * statistics.median(times))
    return best
