"""The bytes that follow from the weights alone: the networks, their gradients and the optimiser, sharded or not."""

from collections import defaultdict

from lightrft.config import Config
from lightrft.config.model import ModelConfig
from lightrft.training.memory.device import Device
from lightrft.training.memory.workload import Workload
from lightrft.training.teacher import teacher_weights

ByteCounts = dict[str, float]  # bytes, by the name that the plan prints

_NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)  # 4 bits, a byte for each block of 64, and a float for 256 of those
MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2 + 8 / 256}


class WeightMemory:
    """What one rank holds. `resident` is on its device all the time, and `host` is offloaded."""

    def __init__(self, config: Config, workload: Workload, device: Device) -> None:
        self.settings, self.size, self.ranks = config.train, device.dtype.itemsize, device.count
        self.shape = shape = workload.shape(config.model)
        self.trains = workload.command != "eval"
        self.offloads = self.trains and config.train.offload and device.is_gpu
        self.shards_weights = self.trains and config.train.shards_weights
        # ZeRO's stages: 1 shards the optimiser, 2 the gradients too, and 3, like FSDP2, the weights too.
        self.stage = {"fsdp": 3, "deepspeed": config.train.zero_stage}.get(config.train.parallel, 0)
        shares_prompts = config.model.share_prompts and not workload.family.fallback_reason()
        is_zero = config.train.parallel == "deepspeed"
        self.in_layers = shape.in_layers if shares_prompts or not is_zero else 0  # gathered one by one
        # ZeRO gathers what lies outside the layers for all networks at once.
        self.copies_gathered = workload.has_reference + workload.has_critic if is_zero else 0
        self.resident: ByteCounts = defaultdict(float)
        self.host: ByteCounts = defaultdict(float)
        self.gradients = 0.0  # on the device, from an update's first backward pass to its optimiser step
        self.trained = 0  # the number of weights that Adam updates, a critic's included

        no_head = 0 if shape.is_tied else shape.head  # a reward model and a critic drop it
        dropped = no_head if workload.command == "reward-model" else 0
        self.unsharded = shape.encoder_weights if "encoder" not in config.model.train else 0
        self.weight_bytes: float = self.size * (shape.total - dropped)
        if config.model.quantize:
            self.weight_bytes -= (self.size - _NF4_BYTES) * sum(shape.decoder_linears)
        self.resident["weights"] = self.size * self.unsharded
        self._place("weights", self.weight_bytes - self.size * self.unsharded, self.shards_weights)
        if self.trains:
            self._add_trained("optimiser", shape.trained - dropped * shape.trains_head)
        if workload.has_reference:
            # New adapters begin at zero, so a reference that never moves needs none.
            copies_adapters = config.algorithm.kl.refresh_every or config.model.adapter
            copied = shape.trained - (0 if copies_adapters else shape.adapters)
            self._place("reference", self.size * copied, self.shards_weights)
            if cache_bytes := config.model.reference_cache_gb * 2**30:
                rows = workload.train
                if rows and not workload.max_turns:  # else a row has a prompt for each turn
                    per_row = rows.prompt * shape.decoder.keys_and_values(self.size) + self.size * shape.decoder.width
                    cache_bytes = min(cache_bytes, rows.rows * per_row)
                (self.host if device.is_gpu else self.resident)["reference"] += cache_bytes
        if workload.has_critic:
            copied = shape.trained - no_head * shape.trains_head
            self._place("critic", self.size * copied, self.shards_weights)
            self._add_trained("critic", copied)
        self.reward_model = None
        if settings := config.reward_settings.model:
            self.reward_model = frozen = workload.shape(ModelConfig(path=settings.path))
            self.resident["reward model"] = self.size * (frozen.total - (0 if frozen.is_tied else frozen.head))
        self.judge = None
        if (judge := config.reward_settings.judge) and judge.path:
            self.judge = workload.shape(ModelConfig(path=judge.path))
            self.resident["reward model"] += self.size * self.judge.total
        if workload.speech_models:
            self.resident["speech models"] = sum(model.weight_bytes for model in workload.speech_models)
        self.teacher = None
        if workload.command == "train" and config.algorithm.teacher:  # each rank holds all of it
            self.teacher = workload.shape(teacher_weights(config).settings)
            self.resident["teacher"] = self.size * self.teacher.total

    def _place(self, part: str, count: float, is_sharded: bool) -> None:
        """Of weights, only shards are offloaded."""
        where = self.host if is_sharded and self.offloads else self.resident
        where[part] += count / self.ranks if is_sharded else count

    def _add_trained(self, part: str, count: int) -> None:
        """Float32 master weights, Adam's moments, which appear at the first update, and float32 gradients."""
        settings = self.settings
        self.trained += count
        has_masters = self.size < 4 or settings.parallel == "deepspeed" or (settings.offload and not self.stage)
        share = count / self.ranks if self.stage else count
        optimiser = share * (4 * has_masters + MOMENT_BYTES[settings.optimizer])
        (self.host if self.offloads else self.resident)[part] += optimiser
        if self.offloads:
            self.host["gradients"] += 4 * share
        elif settings.offload or settings.parallel == "deepspeed":  # their buffers are kept between updates
            self.resident["gradients"] += 4 * share
        else:
            self.gradients += 4 * share
        if self.stage == 1:
            self.gradients += self.size * count

    def gathered_for_a_pass(self) -> float:
        """Sharded weights that a pass holds in full: those outside the decoder's layers, and two layers at a time."""
        two_layers = 2 * self.in_layers / self.shape.decoder.layers
        copies = self.copies_gathered * self._outside_layers() * self.shape.trained / self.shape.total
        return self.size * (self._outside_layers() + copies + two_layers) * self.shards_weights

    def unreduced_gradients(self) -> float:
        """Those of the sharded weights outside the layers are full until the pass ends, and are reduced in float32."""
        trained = self._outside_layers() * self.shape.trained / self.shape.total
        return (self.size + 4) * trained * self.shards_weights

    def _outside_layers(self) -> int:
        return self.shape.total - self.in_layers - self.unsharded

    def gathered_for_sampling(self) -> ByteCounts:
        """The built-in engine needs the full policy on every rank, beside the shards."""
        return {"weights": self.weight_bytes - self.size * self.unsharded} if self.shards_weights else {}
