"""`judge`: a chat model reads the completion and gives it a score."""

import re

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lightrft.config.rewards import JudgeConfig
from lightrft.data.rows import text_of
from lightrft.errors import UserError
from lightrft.rewards.base import Reward, per_completion
from lightrft.types import Prompt
from lightrft.utils.chat import Chat

_SECTION = "reward_settings.judge"
# Only a score that ends the reply counts: an earlier one may be quoted from the completion.
_SCORE = re.compile(r"(?:^|\bscore[\s*:=]+)(\d+(?:\.\d+)?)(?: ?/ ?(\d+))?[\s*.`]*\Z", re.IGNORECASE)


def parse_score(reply: str, max_score: int) -> float:
    """Parse the score that ends a judge's reply, and scale it to between 0 and 1."""
    match = _SCORE.search(reply.rpartition("</think>")[2].strip())
    if not match or float(match[1]) > max_score or int(match[2] or max_score) != max_score:
        raise ValueError(f"the judge's reply does not end in a score from 0 to {max_score}: {reply[-200:]!r}")
    return float(match[1]) / max_score


def judge_reward(settings: JudgeConfig) -> Reward:
    """Build the LLM-as-a-judge reward, which fills the template and asks a chat model for a score."""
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

    columns = tuple(sorted(names - {"prompt", "completion"}))
    return Reward("judge", per_completion(ask, settings.concurrency), columns, question)
