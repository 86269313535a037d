from hypothesis import given, settings
from hypothesis import strategies as st


def for_seeds(count):
    """Always the same ones: left to itself, Hypothesis also draws on constants in the source."""
    return lambda test: settings(max_examples=count)(given(st.sampled_from(range(count)))(test))
