"""What `executor` names: a Temporal server, a namespace, and how to use them."""

from typing import TYPE_CHECKING, Annotated, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import Field, ValidationError

from handrail.errors import InputError, requiring_extra
from handrail.state import Role
from handrail.state.record import Authored, Name, Record, explain

if TYPE_CHECKING:
    from handrail.remote.temporal import Temporal

_FORM = "temporal://HOST:PORT/NAMESPACE"
_USUAL_PORT = 7233


class Options(Authored):
    """The URL's query."""

    task_queue: Name = "handrail"
    """For the roles that name none."""
    heartbeat_seconds: Annotated[float, Field(ge=1, le=3600)] = 10
    """A worker that is silent for this long is taken for dead."""


class Endpoint(Record):
    url: str
    target: str
    namespace: str
    """Empty for that of Temporal's client configuration."""
    options: Options

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url := str(url).strip())
            port = parts.port
        except ValueError:
            raise InputError(f"executor must have the form {_FORM}") from None
        if parts.scheme != "temporal" or not parts.hostname:
            raise InputError(f"executor must have the form {_FORM}; leave it out for local turns")
        if "@" in url:
            raise InputError("executor takes no login; set TEMPORAL_API_KEY, or use a profile")
        try:
            options = Options.model_validate(dict(parse_qsl(parts.query, keep_blank_values=True)))
        except ValidationError as error:
            raise InputError(f"executor: {explain(error)}") from None
        target = parts.netloc if port else f"{parts.netloc.rstrip(':')}:{_USUAL_PORT}"
        return cls(
            url=url, target=target, namespace=unquote(parts.path.strip("/")), options=options
        )

    def queue_of(self, role: Role) -> str:
        return role.task_queue or self.options.task_queue

    def connect(self) -> "Temporal":
        """Raises `Unavailable`."""
        with requiring_extra("temporal"):
            from handrail.remote.temporal import Temporal
        return Temporal(self)

    def __str__(self) -> str:
        return self.url.partition("?")[0]
