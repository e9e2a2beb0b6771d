"""The exception that distinguishes an invalid sample from a bug."""

# Added to any other exception that an update raises, so that the command prints its traceback.
UNEXPECTED_ERROR_NOTE = "This is not an InvalidSampleError, so the row is not skipped and processing stops."


class InvalidSampleError(ValueError, TypeError):
    """A model cannot learn or predict a sample, and is unchanged.

    The cause is an invalid feature, target, weight, time, id or owner, or a sample with which the problem has
    no verifiable solution. The commands and `consume` reject a row only for this error, and stop at any other
    error of a streamsvm model. It is both a ValueError and a TypeError, so a handler of either catches it.

    Examples
    --------
    >>> from streamsvm import SVR, InvalidSampleError
    >>> try:
    ...     SVR().learn_one({"size": 1.0}, "high")
    ... except InvalidSampleError as error:
    ...     print(error)
    the target y must be a number, not 'high'
    """


class InvalidFieldError(InvalidSampleError):
    """A reader cannot convert the value of the field `field_name`. `message` includes that name."""

    def __init__(self, message: str, field_name: str = "") -> None:
        super().__init__(message)
        self.field_name = field_name
