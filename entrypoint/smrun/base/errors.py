"""The one exception that users are meant to see."""


class JobError(Exception):
    """A fault in the job or its machine, shown as a message and never as a traceback.

    `message` names the setting and the value received; `fix` says what to change.
    """

    def __init__(self, message: str, fix: str = "", *, cause: str = "bad-job", exit_code: int = 1) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.cause = cause
        self.exit_code = exit_code

    def __str__(self) -> str:
        return f"{self.message} Fix: {self.fix}" if self.fix else self.message
