"""The errors that only runs have."""

from ..errors import ConfigError, ReasonixError


class UnknownRunError(ConfigError):
    """No run has this id and this owner, or it has been deleted."""


class StoreError(ReasonixError):
    """The store of the runs is down, full or damaged."""
