"""The exception that a benchmark command prints without a traceback."""


class UsageError(ValueError):
    """A command-line option is invalid for the given model or files. The message names the option and the remedy."""
