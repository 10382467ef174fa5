"""`http`: a service of the user's gives each completion its reward."""

import json
from typing import Any

from lightrft.config.rewards import HttpConfig
from lightrft.errors import UserError
from lightrft.rewards.base import Reward, per_completion
from lightrft.types import Prompt
from lightrft.utils.http import service_client


def http_reward(settings: HttpConfig) -> Reward:
    """Build the reward that POSTs each completion to the user's service."""
    client = service_client(settings, "reward_settings.http")

    def request(prompt: Prompt) -> dict[str, Any]:
        row = {name: prompt.row.get(name) for name in settings.columns}
        try:
            json.dumps(row, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UserError(f"its reward_settings.http.columns cannot be sent as JSON: {error}") from None
        return {"id": prompt.id, "messages": prompt.messages, "row": row}

    def ask(completion: str, prompt: Prompt) -> Any:
        answer = client.call("", request(prompt) | {"completion": completion})
        if not isinstance(answer, dict) or "reward" not in answer:
            raise ValueError(f'the service should answer {{"reward": number}}, not {answer!r:.200}')
        return answer["reward"]

    return Reward("http", per_completion(ask, settings.concurrency), tuple(settings.columns), request)
