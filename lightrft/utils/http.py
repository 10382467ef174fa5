"""The HTTP client for engines and reward services: many requests at once, each with a deadline and retries."""

import json
import os
import time
from collections.abc import Container
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import urllib3

from lightrft.errors import RunError, UserError

if TYPE_CHECKING:
    from lightrft.config.rewards import ServiceConfig

KEY_VARIABLE = "LIGHTRFT_SERVER_KEY"
CONCURRENT_REQUESTS = 64
_FIRST_PAUSE = 1.0  # seconds; it doubles with each try
_LONGEST_PAUSE = 60.0


@dataclass(eq=False)
class Client:
    """A pooled JSON client with retries. The defaults are for an engine's server."""

    url: str
    key: str | None = field(repr=False)
    timeout: float  # seconds for one try
    hint: str = ""
    tries: int = 3
    total_timeout: float | None = None  # seconds for all tries, if more than for one
    retry_statuses: Container[int] = (429, 502, 503, 504)
    connections: int = CONCURRENT_REQUESTS
    timeout_name: str = "rollout.timeout"
    key_name: str = KEY_VARIABLE

    def __post_init__(self) -> None:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.pool = urllib3.PoolManager(maxsize=self.connections, headers=headers, retries=False)

    def call(self, path: str, body: dict[str, Any] | None = None, tries: int | None = None) -> Any:
        """POST `body`, or GET without one. A lost request is sent again, and every failure is raised."""
        url, tries = self.url.rstrip("/") + path if path else self.url, tries or self.tries
        deadline = time.monotonic() + (self.total_timeout or self.timeout)
        for attempt in range(1, tries + 1):
            pause = min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE)
            try:
                left = urllib3.Timeout(total=min(self.timeout, max(0.01, deadline - time.monotonic())))
                reply = self.pool.request("GET" if body is None else "POST", url, json=body, timeout=left)
            except urllib3.exceptions.ReadTimeoutError:
                fault = f"no answer within {self.timeout_name} ({self.timeout:g} s)"
            except urllib3.exceptions.HTTPError as error:
                fault = f"it cannot be reached ({error})"
            else:
                text = reply.data.decode(errors="replace")
                if reply.status == 200:
                    answer = _parsed(text)
                    if not _reports_failure(answer):
                        return answer
                text = text.replace(self.key, "[key]") if self.key else text  # a refusal may quote it
                fault = f"it answered {reply.status} {text[:500]}"
                fault += f". Set {self.key_name} to its key" if reply.status in (401, 403) else ""
                if reply.status not in self.retry_statuses:
                    break
                pause = max(pause, _retry_after(reply))
            if attempt == tries or time.monotonic() + pause >= deadline:
                break
            time.sleep(pause)
        raise RunError(f"The server at {self.url} failed{path and f' on {path}'}: {fault}.{self.hint}")


def service_client(settings: "ServiceConfig", section: str) -> Client:
    """Build the client of a reward service or chat API. `section` is its config key, for messages."""
    key = os.environ.get(settings.key_variable or "", "").strip()
    # Neither is quoted: the HTTP library would print a malformed key, and the name may be a key pasted by mistake.
    if settings.key_variable and not (key and key.isascii() and key.isprintable()):
        raise UserError(f"The environment variable that {section}.key_variable names is not set, or holds no API key.")
    return Client(
        settings.url,
        key,
        settings.timeout,
        tries=settings.retries + 1,
        total_timeout=settings.timeout + settings.retries * (settings.timeout + _LONGEST_PAUSE),
        retry_statuses={408, 429, *range(500, 600)},
        connections=settings.concurrency,
        timeout_name=f"{section}.timeout",
        key_name=settings.key_variable or f"a variable, named in {section}.key_variable,",
    )


def _retry_after(reply: urllib3.BaseHTTPResponse) -> float:
    try:
        return urllib3.Retry().get_retry_after(reply) or 0.0
    except urllib3.exceptions.InvalidHeader:
        return 0.0


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _reports_failure(answer: Any) -> bool:
    return isinstance(answer, dict) and (answer.get("success") is False or bool(answer.get("error")))
