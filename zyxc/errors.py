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


class OverBudget(ZyxcError, MemoryError):
    """No plan was found within `memory=`. `least` has the bytes of the smallest one."""

    def __init__(self, budget: int, least: int) -> None:
        super().__init__(budget, least)
        self.budget, self.least = budget, least

    def __str__(self) -> str:
        return (
            f"no plan was found within memory={self.budget}. The least was {self.least} bytes "
            f"({self.least / 2**20:,.1f} MiB); allow that much, or use a smaller batch"
        )


class ZyxcWarning(UserWarning):
    """zyxc carried on, but by a slower or more cautious route than was asked for."""
