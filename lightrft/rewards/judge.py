"""`judge`: a chat model reads the completion and gives it a score."""

import re

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lightrft.config.rewards import JudgeConfig
from lightrft.data.rows import text_of
from lightrft.errors import UserError
from lightrft.rewards.base import Reward, each
from lightrft.types import Prompt
from lightrft.utils.chat import Chat

_SECTION = "reward_settings.judge"
# Only a score that ends the reply counts: an earlier one may be quoted from the completion.
_SCORE = re.compile(r"(?:^|\bscore[\s*:=]+)(\d+(?:\.\d+)?)(?: ?/ ?(\d+))?[\s*.`]*\Z", re.IGNORECASE)


def parse_score(reply: str, top: int) -> float:
    found = _SCORE.search(reply.rpartition("</think>")[2].strip())
    if not found or float(found[1]) > top or int(found[2] or top) != top:
        raise ValueError(f"the judge's reply does not end in a score from 0 to {top}: {reply[-200:]!r}")
    return float(found[1]) / top


def judge_reward(settings: JudgeConfig) -> Reward:
    jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
    try:
        template = jinja.from_string(settings.template)
    except TemplateError as error:
        raise UserError(f"{_SECTION}.template is not a valid Jinja template: {error}.") from None
    names = meta.find_undeclared_variables(jinja.parse(settings.template))
    if not names & {"completion", "turns"}:  # an agent's turns hold its actions
        raise UserError(f"{_SECTION}.template must show the judge {{{{ completion }}}}.")
    chat = Chat(settings, _SECTION)
    closing = f"\n\nEnd your reply with 'Score: N', where N is from 0 (worst) to {settings.max_score} (best)."

    def question(prompt: Prompt, completion: str = "") -> str:
        columns = {name: value for name, value in prompt.row.items() if value is not None}
        asked = "\n\n".join(text_of([turn]) for turn in prompt.messages if turn["role"] != "system")
        try:
            return template.render(columns | {"prompt": asked, "completion": completion}) + closing
        except (TemplateError, TypeError) as error:
            raise UserError(f"it does not fill {_SECTION}.template: {error}") from None

    def ask(completion: str, prompt: Prompt) -> float:
        return parse_score(chat.ask(question(prompt, completion)), settings.max_score)

    return Reward("judge", each(ask, settings.concurrency), tuple(sorted(names - {"prompt", "completion"})), question)
