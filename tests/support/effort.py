"""A measure of work that does not depend on how busy the machine is."""

import cProfile


def calls_in(work):
    """Return how many functions, Python's own included, are called in doing `work()`."""
    with cProfile.Profile() as profile:
        work()
    return sum(each.callcount for each in profile.getstats())
