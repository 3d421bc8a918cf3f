"""The error that users see."""


class LensError(Exception):
    """Something that the user can mend. It is shown as one message, never as a traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.cause = cause
        self.remedy = remedy
