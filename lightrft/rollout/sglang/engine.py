"""SGLang's servers: those that `rollout.url` names, or one that we start on loopback with a random key."""

import base64
import contextlib
import pickle
import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightrft.config import Config
from lightrft.config.rollout import Sampling
from lightrft.errors import RunError
from lightrft.models.policy import Policy
from lightrft.rollout.adapter import ADAPTER_NAME, peft_config
from lightrft.rollout.engine import (
    BAN,
    MEMORY_ADVICE,
    completion_from,
    require_same_prompt,
    takes_turns,
)
from lightrft.rollout.server.engine import ServedEngine
from lightrft.rollout.server.media import to_uri
from lightrft.rollout.server.process import running
from lightrft.rollout.sglang.lora import adaptable_layers, with_fused_siblings
from lightrft.rollout.sglang.setup import sglang_colocated_setup
from lightrft.rollout.weights import Bucket
from lightrft.types import Group, Prompt
from lightrft.utils.http import KEY_VARIABLE, Client

_MEMORY = {"tags": ["weights", "kv_cache"]}
_LOG_TAIL = 1500


class SGLangEngine(ServedEngine):
    """SGLang's servers. One that we start is our child process, and sleeps while the trainer works."""

    generate_path = "/generate"

    def __init__(self, policy: Policy, config: Config, longest: int | None, log: Path | None) -> None:
        super().__init__(policy, config)
        self.sleeps, self.asleep = takes_turns(policy) and not self.servers, False
        try:
            self.servers = self.servers or [self._launch(config, longest, log)]
            infos = [server.call("/server_info") for server in self.servers]
            self.ranks = [info["tp_size"] for info in infos]
            layers, rank = list(self.adapter.layers), self.adapter.rank
            self.restrict_adapter([adaptable_layers(layers, rank, info) for info in infos])
        except BaseException:
            self.close()
            raise

    def _launch(self, config: Config, longest: int | None, log: Path | None) -> Client:
        scratch = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        self.sync_folder, log = self.sync_folder or scratch, log or scratch / "engine.log"
        arguments, variables = sglang_colocated_setup(self.family, config, longest, scratch, self.adapter.rank)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port, key = probe.getsockname()[1], secrets.token_hex(16)
        arguments |= {"host": "127.0.0.1", "port": port}
        self.child = self.resources.enter_context(running("sglang", arguments, variables | {KEY_VARIABLE: key}, log))
        server = Client(f"http://127.0.0.1:{port}", key, config.rollout.timeout, f" Its log is {log}.")
        deadline = time.monotonic() + config.rollout.timeout
        while self.child.poll() is None and time.monotonic() < deadline:
            try:
                server.call("/model_info", tries=1)
                return server
            except RunError:
                time.sleep(0.5)
        fault = "was not ready within rollout.timeout" if self.child.poll() is None else "ended while it started"
        raise RunError(f"SGLang {fault}. The end of {log}:\n{log.read_text(errors='replace')[-_LOG_TAIL:]}")

    def request(self, prompt: Prompt, seed: int, sampling: Sampling) -> dict[str, Any]:
        parameters = {
            "n": sampling.samples,
            "sampling_seed": seed,
            "max_new_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": self.family.stop_ids,
            "logit_bias": dict.fromkeys(self.family.banned_ids, BAN) or None,
        }
        request: dict[str, Any] = {
            "input_ids": self.family.prompt_ids(prompt.text),
            "sampling_params": parameters,
            "return_logprob": True,
            "lora_path": ADAPTER_NAME if self.uses_adapter else None,
        }
        for item in prompt.media:
            request.setdefault(f"{item.kind}_data", []).append(to_uri(item))
        return request

    def read_reply(self, prompt: Prompt, reply: Any, sampling: Sampling) -> Group:
        group = Group(prompt, [])
        for sample in reply if isinstance(reply, list) else [reply]:
            require_same_prompt(prompt, sample["meta_info"]["prompt_tokens"])
            logprobs = [place[0] for place in sample["meta_info"]["output_token_logprobs"]]
            group.completions.append(completion_from(sample["output_ids"], logprobs, self.family, sampling))
        return group

    def send_weights(self, weights: Iterator[Bucket]) -> None:
        self._wake()
        for server in self.servers if self.send_frozen else ():
            with contextlib.suppress(RunError):  # a run that was stopped in mid-sync left its update open
                server.call("/end_weight_update", {})
        if self.sync_folder:
            return super().send_weights(weights)
        self.tell_all("/begin_weight_update", {})
        super().send_weights(weights)
        self.tell_all("/end_weight_update", {})

    def load(self, bucket: Bucket | Path) -> None:
        if isinstance(bucket, Path):
            return self.tell_all("/update_weights_from_disk", {"model_path": str(bucket.parent), "flush_cache": False})
        self._send_tensors("/update_weights_from_tensor", list(bucket.items()), flush_cache=False)

    def load_adapter(self, tensors: Bucket) -> None:
        tensors = with_fused_siblings(tensors, self.family.text_config)
        for server in self.servers:
            with contextlib.suppress(RunError):  # it may hold none. If one stays, loading fails
                server.call("/unload_lora_adapter", {"lora_name": ADAPTER_NAME})
        path = "/load_lora_adapter_from_tensors"
        self._send_tensors(path, tensors, lora_name=ADAPTER_NAME, config_dict=peft_config(tensors))

    def _send_tensors(self, path: str, tensors: object, **options: Any) -> None:
        content = base64.b64encode(pickle.dumps(tensors)).decode()  # the one form that it reads
        for server, ranks in zip(self.servers, self.ranks, strict=True):
            server.call(path, {"serialized_named_tensors": [content] * ranks} | options)

    def clear_caches(self) -> None:
        self.tell_all("/flush_cache?timeout=60", {})  # the media embeddings too

    def start(self, prompts: list[Prompt], seeds: list[int], sampling: Sampling) -> Callable[[], list[Group]]:
        self._wake()
        return super().start(prompts, seeds, sampling)

    def sleep(self) -> None:
        if self.sleeps and not self.asleep:
            self.tell_all("/release_memory_occupation", _MEMORY)
            self.asleep = True

    def _wake(self) -> None:
        if self.asleep:
            torch.cuda.empty_cache()
            try:
                self.tell_all("/resume_memory_occupation", _MEMORY)
            except RunError as error:
                raise RunError(f"{error} {MEMORY_ADVICE}") from None
            self.asleep = False
