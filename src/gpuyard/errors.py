"""Failures that a command reports in one message, without a traceback."""


class GpuyardError(Exception):
    """Something outside gpuyard went wrong, and the message says what to do about it."""

    exit_code = 1


class InputError(GpuyardError):
    """A file, flag or field is wrong. The message names it."""

    exit_code = 2
