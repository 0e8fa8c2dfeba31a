"""The errors that users catch."""


class DistFFTError(Exception):
    """Bad arguments, disagreement between ranks, or a failure while preparing a call."""


class LayoutError(DistFFTError):
    """A layout is malformed, or its bricks do not tile the array."""


class CallbackError(DistFFTError):
    """A callback is malformed, cannot be compiled, or reads outside a table."""


class CallbackConflictError(CallbackError):
    """Two bricks on one device were given a function each, or unequal data."""


class CaseError(DistFFTError):
    """A case file cannot be read, or asks for something that cannot be run."""
