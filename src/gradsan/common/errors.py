"""The one exception that the commands turn into a message."""


class InputError(Exception):
    """Bad usage, configuration or input. Its text is one line for the user, and the exit status is 2."""
