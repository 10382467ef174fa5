"""Choose the budgets that the user left unset: the fastest that fit the device."""

import math

from lightrft.config import Config
from lightrft.config.rollout import Sampling
from lightrft.models.audio_model import ACTIVATION_BYTES_PER_SECOND, batch_seconds
from lightrft.models.families.text_to_speech import TextToSpeech
from lightrft.training.batches import Budgets
from lightrft.training.memory.device import GIB, Device
from lightrft.training.memory.host import Host
from lightrft.training.memory.phases import ENGINE_ASLEEP_BYTES, ENGINE_WORKING_BYTES, Phases, added, total
from lightrft.training.memory.plan import Plan
from lightrft.training.memory.weights import ByteCounts
from lightrft.training.memory.workload import Lengths, Workload

_MICRO_BATCHES = (4096, 3072, 2048, 1536, 1024, 768, 512, 256)
# A CPU gains no speed from large batches, and its memory is the whole machine's.
_CPU_WORKING_BYTES, _CPU_KV_BYTES = 1.5 * GIB, 2.5 * GIB
_SAMPLING_SHARE = 0.85  # of the free room: a cache that grows and shrinks leaves gaps in the allocator
_CPU_ENGINE_KV_GB = 1.0
# An engine gets at least this where there is room: on a large GPU, vLLM's own profiling reserves more to work in.
_GENEROUS_ENGINE_SHARE = 0.4


def make_plan(config: Config, workload: Workload, device: Device) -> Plan:
    """The plan with the fastest budgets that fit the device, or failing that with the leanest."""
    planner = _Planner(config, workload, device)
    plans = [planner.plan(tokens, checkpointing) for tokens, checkpointing in planner.candidates()]
    fitting = [plan for plan in plans if plan.fits_device]
    modest = [plan for plan in fitting if device.is_gpu or _is_modest(plan)]
    return modest[0] if modest else min(fitting or plans, key=lambda plan: (plan.peak, _working_bytes(plan)))


def _is_modest(plan: Plan) -> bool:
    """glibc keeps about as many freed bytes as a pass has in use, so a CPU needs room for those twice."""
    working = _working_bytes(plan)
    return working <= _CPU_WORKING_BYTES and plan.peak + working <= plan.device.usable


def _working_bytes(plan: Plan) -> float:
    return max(parts.get("activations", 0) + parts.get("logits", 0) for parts in plan.phases.values())


class _Planner:
    def __init__(self, config: Config, workload: Workload, device: Device) -> None:
        self.config, self.workload, self.device = config, workload, device
        self.phases = Phases(config, workload, device)
        self.weights, rollout = self.phases.weights, config.rollout
        self.per_token = self.phases.decoder.keys_and_values(device.dtype.itemsize)
        # The phases that sample: their rows, their settings, and this rank's prompts at a time.
        self.sampled: dict[str, tuple[Lengths, Sampling, int]] = {}
        if workload.command == "train" and workload.train:
            self.sampled["sampling"] = workload.train, rollout, math.ceil(rollout.prompts / device.count)
        if (workload.command in ("train", "eval") or workload.samples_held_out) and workload.eval:
            batch = max(1, rollout.prompts * rollout.samples // config.eval.samples)
            prompts = min(batch, math.ceil(workload.eval.rows / device.count))
            self.sampled["evaluation"] = workload.eval, config.eval, prompts
        longest = max([0, *(rows.sample + rows.encoder_tokens for rows, _, _ in self.sampled.values())])
        self.one_sample = self.per_token * longest
        self.beside_device = Host.of(self.phases)
        self.resident, self.host = self.weights.resident, total(self.weights.host)
        if device.is_gpu:
            self.host += self._decoded_media()
        else:
            self.resident = added(self.resident, {"media": self._decoded_media()})

    def _decoded_media(self) -> float:
        """The bytes of decoded media in host memory, in a step or in an evaluation between two steps."""
        train, held_out, rollout = self.workload.train, self.workload.eval, self.config.rollout
        prompts = math.ceil(rollout.prompts / self.device.count)
        stepping = self.phases.decoded_media(train, prompts * rollout.sync_every) if train else 0.0
        if not held_out:
            return stepping
        batch = self.sampled["evaluation"][2] if "evaluation" in self.sampled else min(prompts, held_out.rows)
        prefetched = prompts * train.mean_decoded_bytes if train and self.config.data.workers else 0.0
        return max(stepping, prefetched + self.phases.decoded_media(held_out, batch))

    def candidates(self) -> list[tuple[int, bool]]:
        """Micro-batch sizes with checkpointing off or on, fastest first."""
        settings, rows = self.config.train, self.workload.train
        given = settings.model_fields_set
        sizes = (settings.micro_batch_tokens,) if "micro_batch_tokens" in given else _MICRO_BATCHES
        if "micro_batch_tokens" not in given and settings.parallel == "fsdp" and not self.phases.shares_prompts:
            sizes = (1,)  # one sample: each that a rank lacks would be padded with a whole pass
        if "gradient_checkpointing" in given or not rows or not self.weights.shape.can_checkpoint:
            return [(size, settings.gradient_checkpointing) for size in sizes]
        # Checkpointing costs a third more. So do micro-batches that idle a GPU, or that are a quarter repeated prompt.
        repeated = min(4 * rows.prompt, rows.prompt + self.phases.samples * rows.completion)
        efficient = min(sizes[0], max(1024 if self.device.is_gpu else 0, repeated * (self.phases.samples > 1)))
        return [(size, False) for size in sizes if size >= efficient] + [(size, True) for size in sizes]

    def plan(self, tokens: int, checkpointing: bool) -> Plan:
        """The plan with this micro-batch and checkpointing, and a sampler's budget that fits beside them."""
        workload, weights, rollout = self.workload, self.weights, self.config.rollout
        resident, host, obstacle = self.resident, self.host, None
        kv_cache_gb, share = rollout.kv_cache_gb, rollout.memory_share
        if kv_cache_gb and kv_cache_gb * GIB < self.one_sample and self.phases.shares_prompts:
            obstacle = f"rollout.kv_cache_gb cannot hold one sample, which needs {self.one_sample / GIB:.3g} GiB."

        extra: dict[str, ByteCounts] = {name: {} for name in self.sampled}
        if self.sampled and (rollout.engine == "builtin" or workload.samples_held_out):
            if self.phases.shares_prompts:
                kv_cache_gb = kv_cache_gb or self._kv_cache_gb(tokens)
            extra = self._sampling(tokens, (kv_cache_gb or 0) * GIB)
        elif self.sampled and not rollout.url and self.device.is_gpu:
            share, awake, is_enough = self._engine_share()
            obstacle = obstacle if is_enough else "rollout.memory_share cannot hold the engine and one sample."
            resident, host = added(resident, {"engine": ENGINE_ASLEEP_BYTES}), host + self._engine_weights()
            extra = {name: {"engine": awake - ENGINE_ASLEEP_BYTES} for name in self.sampled}
        elif self.sampled and not rollout.url:  # on a CPU it never sleeps
            resident = added(resident, {"engine": self._engine_weights() + (kv_cache_gb or _CPU_ENGINE_KV_GB) * GIB})

        if weights.reward_model and (judged := workload.train or workload.eval):
            extra["reward"] = self.phases.scoring(judged, tokens)
        if weights.judge and (judged := workload.train or workload.eval):
            extra["judge"] = self.phases.judging(judged, tokens, self.device.usable - total(resident))
        if workload.speech_models:
            sets = [rows for rows in (workload.train, workload.eval) if rows]
            seconds = max(rows.seconds for rows in sets)  # `ctc` hears one of the rows' clips at a time
            if isinstance(family := workload.family, TextToSpeech):  # the prompt's voice may be decoded too
                longest = max(rows.sample for rows in sets) / family.codec.token_rate
                seconds = max(longest, batch_seconds(self.device.is_gpu))
            extra["speech"] = {"activations": ACTIVATION_BYTES_PER_SECOND * seconds}
        if workload.train:
            extra |= self.phases.update(workload.train, tokens, checkpointing)
            extra["optimiser step"] = self.phases.optimiser_step()
        if workload.eval and (workload.samples_held_out or not self.sampled):
            scoring = self.phases.scoring(workload.eval, tokens)
            extra["evaluation"] = max(scoring, extra.get("evaluation", {}), key=total)
        phases = {name: added(resident, parts) for name, parts in extra.items()}
        budgets = Budgets(tokens, checkpointing, kv_cache_gb, share)
        return Plan(self.config, self.device, budgets, phases, host, self.beside_device, obstacle)

    def _sampling(self, tokens: int, kv_bytes: float) -> dict[str, ByteCounts]:
        return {name: self.phases.sampling(*given, tokens, kv_bytes) for name, given in self.sampled.items()}

    def _kv_cache_gb(self, tokens: int) -> float:
        """The largest budget under which sampling stays within its share of the room, and at least one sample's."""
        room = _SAMPLING_SHARE * (self.device.usable - total(self.resident))
        kv_bytes = room if self.device.is_gpu else min(room, _CPU_KV_BYTES)
        while kv_bytes > self.one_sample and max(map(total, self._sampling(tokens, kv_bytes).values())) > room:
            kv_bytes *= 0.9
        return math.ceil(100 * max(kv_bytes, self.one_sample) / GIB) / 100

    def _engine_weights(self) -> float:
        return self.device.dtype.itemsize * self.weights.shape.total / self.config.rollout.tensor_parallel

    def _engine_share(self) -> tuple[float | None, float, bool]:
        """A colocated engine's share of the GPU, its bytes while awake, and whether they hold one sample.

        The room is what the trainer leaves once Adam's moments exist, though the engine starts before they do.
        """
        rollout, gpu_bytes = self.config.rollout, self.device.total
        fixed = self._engine_weights() + ENGINE_WORKING_BYTES
        outside = ENGINE_WORKING_BYTES if rollout.engine == "sglang" else 0  # vLLM's share holds its working memory
        if rollout.memory_share:
            awake = rollout.memory_share * gpu_bytes + outside
            return rollout.memory_share, awake, awake >= fixed + self.one_sample
        if rollout.kv_cache_gb and rollout.engine == "vllm":
            return None, fixed + rollout.kv_cache_gb * GIB, True
        step_tokens = max(
            prompts * (rows.prompt + sampling.samples * rows.completion)
            for rows, sampling, prompts in self.sampled.values()
        )
        wanted = max(self.per_token * step_tokens, _GENEROUS_ENGINE_SHARE * gpu_bytes - fixed)
        room = self.device.usable - total(self.weights.resident) - fixed - 0.01 * gpu_bytes  # the share is rounded up
        keys = (rollout.kv_cache_gb or 0) * GIB or max(self.one_sample, min(room, wanted))
        share = math.ceil(100 * (fixed + keys - outside) / gpu_bytes) / 100
        return min(share, 1.0), share * gpu_bytes + outside, True
