"""The error that users see."""


class LensError(Exception):
    """A problem that the user can fix. It is shown as its cause and remedy, never as a traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.cause = cause
        self.remedy = remedy
