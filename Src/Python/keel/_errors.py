"""The errors that have no built-in type. Other bad input is a ValueError, and a bad file a RuntimeError."""


class OutOfMemoryError(MemoryError):
    """The device is full, or a cap is too small. Everything stays usable."""


class DeviceLostError(RuntimeError):
    """The GPU is lost to this process. The CPU still works."""


class RankFailedError(RuntimeError):
    """Another rank has failed, died or stalled, and what was loaded on the group is of no more use."""

    rank: int | None


class PromptTooLongError(ValueError):
    """The prompt leaves no room in the context for an answer."""


class TextError(ValueError):
    """One of an encoder's texts cannot be used."""

    index: int


class TextTooLongError(TextError):
    """A text has more tokens than the context, and `truncate` was not asked for."""


class BatchError(RuntimeError):
    """An image or a pipeline's batch failed. `index` is the sample at fault, if there is one."""

    index: int | None


# Tracebacks then give the names that users catch.
for _error in (
    OutOfMemoryError,
    DeviceLostError,
    RankFailedError,
    PromptTooLongError,
    TextError,
    TextTooLongError,
    BatchError,
):
    _error.__module__ = "keel"
