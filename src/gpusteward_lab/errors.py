"""The lab's exceptions."""


class LabError(Exception):
    """The lab could not do what was asked. The message is written for the user."""


class UsageError(LabError):
    """The request itself is wrong, and nothing was changed."""


class InvariantError(LabError):
    """A soak has seen the operator violate an invariant."""
