"""The errors with which a call to the cloud fails."""

from dunnage.runtime.base.tasks import Interrupted


class CloudError(Interrupted):
    """A call failed. The text holds no secret, and `status` is set only if the service itself refused."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class BadCredentials(CloudError):
    """The credentials are missing or malformed, so nothing was sent."""
