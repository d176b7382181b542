"""The exceptions and warnings that zyxc raises."""


class ZyxcError(Exception):
    """The base of every error that zyxc defines."""


class ShapeError(ZyxcError, ValueError):
    """Shapes do not fit the operation."""


class DTypeError(ZyxcError, TypeError):
    """Element types do not fit the operation."""


class TapeError(ZyxcError):
    """A tape was used in a way that a replay could not honour."""


class BackendError(ZyxcError):
    """A device, its compiler or its runtime failed or is missing."""


class DistributedError(ZyxcError):
    """The processes of a job could not be joined, disagree about a collective, or lost one."""


class FormatError(ZyxcError):
    """A file is damaged or is not in the format expected."""


class SettingError(ZyxcError, ValueError):
    """An environment variable, config entry or option has a value that zyxc does not accept."""


class LinAlgError(ZyxcError, ValueError):
    """A matrix lacks a property that a linear-algebra routine needs."""


class ZyxcWarning(UserWarning):
    """zyxc carried on, but by a slower or more cautious route than was asked for."""
