"""The error that ends a request."""


class Refusal(Exception):
    """Why a request gets no answer. The message is for the client, so it names nothing internal."""

    def __init__(
        self,
        status: int,
        reason: str,
        message: str,
        *,
        headers: dict[str, str] | None = None,
        engine_body: bytes | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        """A word from a fixed set: the error's `code`, and its label in logs and metrics."""
        self.message = message
        self.headers = headers or {}
        self.engine_body = engine_body
        """An engine's own error body, which the client gets in place of ours."""


def busy(status: int, reason: str, message: str, retry_after_s: int = 1) -> Refusal:
    return Refusal(status, reason, message, headers={"Retry-After": str(retry_after_s)})
