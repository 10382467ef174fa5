"""The bytes that each phase of a step holds at its worst moment. Phases never overlap, so the largest is the peak."""

import math
from collections import defaultdict

from lightrft.config import Config
from lightrft.config.rollout import Sampling
from lightrft.models.attention import BLOCK_TOKENS
from lightrft.models.kernels.linear import ONEDNN_WEIGHTS
from lightrft.models.logprobs import CHUNK_LOGITS
from lightrft.models.runtime import prefers_onednn
from lightrft.rollout.builtin.block_manager import BlockSizes
from lightrft.rollout.builtin.engine import MAX_DECODE_ROWS, max_decode_rows
from lightrft.rollout.builtin.packed_weights import STEPS_TO_REPAY
from lightrft.training.memory.device import GIB, Device
from lightrft.training.memory.shapes import DELTA_CHUNK
from lightrft.training.memory.weights import ByteCounts, WeightMemory
from lightrft.training.memory.workload import Lengths, Workload

# vLLM and SGLang: the activations and CUDA graphs of one that is awake, and what a sleeping one does not give back.
ENGINE_WORKING_BYTES, ENGINE_ASLEEP_BYTES = 2.5 * GIB, 1.0 * GIB
_CHARACTERS_PER_TOKEN = 4
_PICTURE_COPIES = 5  # that Pillow, and then the processor, hold for a moment beside a decoded picture (measured)


def added(*several: ByteCounts) -> ByteCounts:
    """The sum of each part."""
    sums: ByteCounts = defaultdict(float)
    for parts in several:
        for name, count in parts.items():
            sums[name] += count
    return sums


def total(parts: ByteCounts) -> float:
    """The sum of all parts."""
    return sum(parts.values())


class Phases:
    """Each method gives what a phase holds on top of `weights.resident`, for the longest rows."""

    def __init__(self, config: Config, workload: Workload, device: Device) -> None:
        self.config, self.workload, self.device = config, workload, device
        self.weights, self.size = WeightMemory(config, workload, device), device.dtype.itemsize
        self.shape, self.decoder = self.weights.shape, self.weights.shape.decoder
        self.shares_prompts = config.model.share_prompts and not workload.family.fallback_reason()
        self.is_encoder_frozen = self.shares_prompts and "encoder" not in config.model.train
        self.prompts = math.ceil(config.rollout.prompts / device.count)  # of this rank, in a step
        # DPO and a reward model read a chosen and a rejected reply.
        self.samples = {"sft": 1, "dpo": 2, "reward-model": 2}.get(workload.command, config.rollout.samples)
        if workload.max_turns:  # each turn of each sample may have a prompt of its own
            self.prompts, self.samples = self.prompts * self.samples * workload.max_turns, 1

    def update(self, rows: Lengths, budget: int, checkpointing: bool) -> dict[str, ByteCounts]:
        """A micro-batch's `loss`, which is the head forward and back, and its `backward` pass through the layers."""
        shape, decoder, size, weights = self.shape, self.decoder, self.size, self.weights
        tokens, prompts, scored, is_only_one = self._micro_batch(rows, budget)
        layer = tokens * decoder.saved(size) + self._attention_copies(rows, prompts, scored)
        layer += prompts * rows.encoder_tokens * 2 * decoder.kv_width * size  # cross-attention's keys and values
        recurrent = tokens * decoder.saved(size) + self._delta_rule(rows, prompts, scored)
        kept = (decoder.layers - decoder.recurrent_layers) * layer + decoder.recurrent_layers * recurrent
        if checkpointing:
            kept = decoder.layers * tokens * size * decoder.streams * decoder.width
        kept += tokens * decoder.width * (4 + 5 * size)  # embeddings, the last norm, and the head's inputs
        kept += prompts * self._encoder_activations(rows, checkpointing)
        kept *= 1 + self.workload.has_critic  # one backward pass goes through both
        working = tokens * decoder.backward(size) + (max(layer, recurrent) if checkpointing else 0)
        working += self._dequantised()
        if self.shares_prompts and self.device.is_gpu and size == 2:
            # FlashAttention sums the queries' gradient in float32, with each sequence padded by a tile.
            working += 4 * decoder.query_width * (tokens + 128 * (prompts + scored / rows.completion))

        # Until a second micro-batch, gradients grow only as fast as the backward pass frees activations.
        earlier = 0.0 if is_only_one else weights.gradients
        logits, chunks = self._logits(rows, scored)
        head = size * shape.head * shape.trains_head * bool(logits)  # its gradient, which each chunk adds to
        # A weight's gradient exists in full before it is added to the sum, and twice if the head is the embedding.
        becomes_the_sum = is_only_one and size == 4 and not weights.offloads
        arriving = size * shape.largest_trained * ((not becomes_the_sum) + (shape.is_tied and shape.trains_head))
        held = {"weights": weights.gathered_for_a_pass(), "activations": kept}
        loss = [  # a chunk's forward pass, and its backward pass, where only the logits' gradient is left
            held | {"logits": logits, "gradients": earlier + head * (chunks > 1)},
            held | {"logits": logits * size / self._bytes_per_logit(), "gradients": earlier + head * min(chunks, 2)},
        ]
        backward = [  # in the last layer, in the first, and at the embedding
            held | {"activations": kept + working, "gradients": earlier + head * shape.is_tied},
            held | {"activations": working * checkpointing, "gradients": weights.gradients + head * shape.is_tied},
            {"gradients": weights.gradients + max(arriving, weights.unreduced_gradients())},
        ]
        media = self._media(rows, self.prompts)
        return {"loss": added(max(loss, key=total), media), "backward": added(max(backward, key=total), media)}

    def optimiser_step(self) -> ByteCounts:
        """All gradients, and one tensor on its way from its master weight."""
        has_masters_here = self.size < 4 and not self.weights.offloads
        return {"gradients": self.weights.gradients, "optimiser": 2 * self.shape.largest_trained * has_masters_here}

    def scoring(self, rows: Lengths, budget: int) -> ByteCounts:
        """A pass without gradients: a supervised run's evaluation, or a reward model."""
        tokens, _, scored, _ = self._micro_batch(rows, budget)
        reward_model = self.weights.reward_model
        activations = tokens * (reward_model or self.shape).decoder.forward(self.size) + self._dequantised()
        logits = 0.0 if reward_model else self._logits(rows, scored)[0]
        parts = {"activations": max(activations, self._encoding(rows)), "logits": logits}
        parts["weights"] = 0 if reward_model else self.weights.gathered_for_a_pass()
        return added(parts, self._media(rows, self.prompts))

    def judging(self, rows: Lengths, budget: int, room: float) -> ByteCounts:
        """A local judge's engine, on one batch of questions. Each counts as its template, a prompt and a completion."""
        settings, judge = self.config.reward_settings.judge, self.weights.judge
        assert settings and judge
        questions = min(settings.concurrency, self.prompts * self.samples)
        question = rows.sample + len(settings.template) / _CHARACTERS_PER_TOKEN
        prefill = min(questions * question, max(budget, question)) * judge.decoder.forward(self.size)
        one = (question + settings.max_tokens) * judge.decoder.keys_and_values(self.size)
        cached = max(one, min(questions * one, room / 2))  # its KV cache takes at most half of what is free
        parts = {
            "keys and values": cached,
            "activations": prefill,
            "logits": questions * judge.vocabulary * (self.size + 8),
        }
        return added(parts, self._media(rows, self.prompts))

    def sampling(self, rows: Lengths, sampling: Sampling, prompts: int, budget: int, kv_bytes: float) -> ByteCounts:
        """The built-in engine at its fullest, in a prefill or in a decode step."""
        decoder, size, per_token = self.decoder, self.size, self.decoder.keys_and_values(self.size)
        groups, samples, cached, is_full = self.decode_batch(rows, sampling, prompts, kv_bytes)
        sizes = self._block_sizes(rows, sampling)
        # Once the cache is full, later prompts and preempted samples are prefilled beside all the others.
        prefilled = min(cached if is_full else groups * rows.prompt, max(budget, rows.sample))
        at_first = groups * sizes.tokens(rows.shared_keys, samples // groups, 1)
        prefill: ByteCounts = {
            "keys and values": per_token * (cached if is_full else min(cached, at_first)),
            "activations": max(prefilled * decoder.forward(size), self._encoding(rows)) + self._dequantised(),
        }
        # One layer is copied as the cache grows. Each row has a partial result for each block, and a query for it.
        partials = samples * math.ceil(rows.shared_keys / sizes.prompt) + cached / sizes.completion
        attention = max(cached * per_token / decoder.layers, partials * decoder.query_width * 2 * size)
        # The logits, their log-probs, and their probabilities. top_p adds its bits, digits and float64 masses.
        per_logit = size + 4 + 4 * (sampling.temperature > 0) + 4 * bool(sampling.top_k)
        per_logit += 28 * (sampling.top_p < 1 and not sampling.top_k)
        state_bytes = self.workload.family.state_bytes
        states = state_bytes * min(samples, max_decode_rows(state_bytes, kv_bytes))
        decode: ByteCounts = {"keys and values": per_token * cached + states}
        packed = size * (self.shape.in_layers + self.shape.head)
        uses_onednn = not self.device.is_gpu and size == 4 and prefers_onednn() and decoder.width**2 >= ONEDNN_WEIGHTS
        if uses_onednn and rows.completion > 2 * STEPS_TO_REPAY:
            decode["weights"] = packed * (packed + per_token * cached <= kv_bytes)
        logits: float = samples * self.shape.vocabulary * per_logit
        moments = [prefill, decode | {"activations": attention + self._dequantised()}, decode | {"logits": logits}]
        if self.device.is_gpu and self.config.rollout.cuda_graphs and self.shares_prompts and not state_bytes:
            # A graph's pool keeps all that its step used, also while the cache grows or later prompts are prefilled.
            pool: ByteCounts = {"graphs": logits + samples * decoder.forward(size) + self._dequantised()}
            moments = [prefill | pool if is_full else prefill, decode | pool | {"activations": attention}]
        return added(max(moments, key=total), self._media(rows, prompts), self.weights.gathered_for_sampling())

    def decode_batch(
        self, rows: Lengths, sampling: Sampling, prompts: int, kv_bytes: float
    ) -> tuple[int, int, float, bool]:
        """The most prompts, samples and cached tokens that are decoded together, and whether others may wait."""
        if not self.shares_prompts and (self.config.rollout.engine == "builtin" or self.workload.samples_held_out):
            return 1, 1, rows.sample, False
        sizes, fed, group = self._block_sizes(rows, sampling), rows.completion - 1, sampling.samples
        room = max(kv_bytes / self.decoder.keys_and_values(self.size), sizes.tokens(rows.shared_keys, 1, fed))
        if self.workload.max_concurrent:
            prompts, group = min(prompts * group, self.workload.max_concurrent), 1
        whole, all_samples = prompts * sizes.tokens(rows.shared_keys, group, fed), prompts * group
        # Rows are most while samples are young, and take one page each.
        fewest_keys = rows.encoder_tokens or rows.shortest_prompt
        group = int(max(1, min(group, MAX_DECODE_ROWS, (room - fewest_keys) // sizes.completion)))
        young = sizes.tokens(fewest_keys, group, 1)
        groups = int(max(1, min(prompts, math.ceil(MAX_DECODE_ROWS / group), room // young)))
        return groups, groups * group, min(room, whole), whole > room or all_samples > MAX_DECODE_ROWS

    def _block_sizes(self, rows: Lengths, sampling: Sampling) -> BlockSizes:
        if not self.shares_prompts:  # the fallback's cache has no blocks, and its model may have no attention
            return BlockSizes(rows.shared_keys, rows.completion)
        lengths = [rows.encoder_tokens or rows.shortest_prompt, rows.shared_keys]
        longest = sampling.model_copy(update={"max_new_tokens": rows.completion})
        return BlockSizes.choose(lengths, longest, self.workload.family.text_config)

    def _micro_batch(self, rows: Lengths, budget: int) -> tuple[float, float, float, bool]:
        """The fullest one's tokens, prompts and completion tokens, and whether it is the only one of its update."""
        groups = math.ceil(self.prompts / self.workload.minibatches)
        group = rows.sample + (self.samples - 1) * rows.completion
        indivisible = group if self.workload.command in ("dpo", "reward-model") else rows.sample
        whole_rows = budget // rows.shortest_sample * group  # rows of a known length may leave room that none fits
        tokens = max(indivisible, min(budget, whole_rows, groups * group))
        piece = min(tokens, rows.shortest_prompt + self.samples * rows.completion)  # a longer group is split
        prompts = min(groups, tokens / piece)
        scored = min(tokens - prompts * rows.shortest_prompt, groups * self.samples * rows.completion)
        is_only_one = groups * group <= budget
        if self.shares_prompts:
            return tokens, prompts, max(scored, rows.completion), is_only_one
        samples = max(1, scored // rows.completion, math.floor(prompts))  # each of which has the prompt again
        return samples * rows.sample, samples, samples * rows.completion, is_only_one

    def _attention_copies(self, rows: Lengths, prompts: float, scored: float) -> float:
        """In one layer, each block of completions keeps its keys and values behind its prompt's, and a mask."""
        if not self.shares_prompts:
            return 0.0
        block = rows.completion * max(1, min(self.samples, BLOCK_TOKENS // rows.completion))
        blocks = max(prompts, scored / block)
        masks = scored * (rows.prompt + min(block, BLOCK_TOKENS))
        return self.size * (2 * self.decoder.query_width * (blocks * rows.prompt + scored) + masks)

    def _delta_rule(self, rows: Lengths, prompts: float, scored: float) -> float:
        """What a recurrent layer keeps, for each prompt and each completion in whole chunks."""
        prompt, completion = (
            DELTA_CHUNK * math.ceil(length / DELTA_CHUNK) for length in (rows.prompt, rows.completion)
        )
        return 4 * self.decoder.recurrent_floats * (prompts * prompt + scored / rows.completion * completion)

    def _logits(self, rows: Lengths, scored: float) -> tuple[float, int]:
        """The bytes of one chunk's logits and log-probs, and the number of chunks."""
        if self.workload.command == "reward-model":
            return 0.0, 0
        vocabulary, size = self.shape.vocabulary, self.size
        most = max(1, CHUNK_LOGITS // vocabulary)
        per_logit = self._bytes_per_logit()
        if self.shares_prompts:
            return min(scored, most) * vocabulary * per_logit, math.ceil(scored / most)
        kept = scored * (size if rows.completion > most else 4)  # the fallback keeps those of every sample
        return (kept + rows.completion * per_logit) * vocabulary, math.ceil(scored / rows.completion)

    def _bytes_per_logit(self) -> int:
        """As the head gives it, in float32 if it was not, and as a log-prob. An entropy bonus takes six buffers."""
        soft_cap = self.size if getattr(self.workload.family.text_config, "final_logit_softcapping", None) else 0
        return soft_cap + (24 if self.config.algorithm.entropy.coef else self.size + 4 * (self.size < 4) + 4)

    def _encoder_activations(self, rows: Lengths, checkpointing: bool) -> float:
        """What the encoder and the projector keep of one prompt for the backward pass."""
        most = 0.0
        for kind, encoder in self.shape.encoders.items():
            stack, trained = encoder.stack, self.config.model.train
            per_token = 4 * self.size * encoder.features * (trained != ["language"])
            if "encoder" in trained:
                layer = self.size * stack.width if checkpointing else stack.saved(self.size)
                per_token += encoder.positions * stack.layers * layer
            most = max(most, rows.media[kind] * per_token)
        return most

    def _encoding(self, rows: Lengths) -> float:
        """An encoder's pass over one prompt's media, without gradients."""
        encoders = self.shape.encoders.items()
        return max([0, *(rows.media[kind] * e.positions * e.stack.forward(self.size) for kind, e in encoders)])

    def _media(self, rows: Lengths, prompts: int) -> ByteCounts:
        """Pixels and a frozen encoder's outputs stay with their prompts for a step. They are in host memory."""
        return {} if self.device.is_gpu else {"media": self._processed_media(rows, prompts)}

    def _processed_media(self, rows: Lengths, prompts: int) -> float:
        sizes = (
            (rows.media[kind] + (prompts - 1) * rows.mean_media[kind])
            * (self.size * encoder.features * self.is_encoder_frozen + 4 * encoder.pixels)
            for kind, encoder in self.shape.encoders.items()
        )
        return max(sizes, default=0)

    def host_caches(self) -> float:
        """Host memory for the encoder's cache, and beside a GPU for a step's pixels and encoder outputs."""
        sets = [rows for rows in (self.workload.train, self.workload.eval) if rows]
        outputs = sum(
            rows.rows * rows.mean_media[kind] * self.size * encoder.features * self.is_encoder_frozen
            for rows in sets
            for kind, encoder in self.shape.encoders.items()
        )
        step = max((self._processed_media(rows, self.prompts) for rows in sets if self.device.is_gpu), default=0)
        recognized = sum(model.cache_bytes for model in self.workload.speech_models)
        return min(outputs, self.config.model.encoder_cache_gb * GIB) + step + recognized

    def decoded_media(self, rows: Lengths, prompts: int) -> float:
        """Host memory for a batch's decoded media, the next batch's that is prefetched, and each decoder's copies."""
        workers = self.config.data.workers
        held = prompts * (2 if workers else 1)
        copies = max(1, min(workers, prompts)) * _PICTURE_COPIES * rows.picture_bytes
        return rows.decoded_bytes + (held - 1) * rows.mean_decoded_bytes + copies

    def _dequantised(self) -> float:
        """A 4-bit layer is expanded for each product."""
        return self.size * max(self.shape.decoder_linears, default=0) if self.config.model.quantize else 0
