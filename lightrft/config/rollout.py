"""The `rollout` and `eval` sections, which both say how completions are sampled."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from lightrft.config.section import Options, Section, Share, Url

_RESULT_TOKENS = 2048


class Sampling(Section):
    """The sampling parameters. Nothing is taken from the checkpoint's generation config."""

    samples: PositiveInt = Field(1, description="Completions for each prompt.")
    max_new_tokens: PositiveInt = Field(256, description="A completion with no stop token by then is truncated.")
    temperature: NonNegativeFloat = Field(0.0, description="0 is greedy.")
    top_p: Share = Field(1.0, description="Sample from the likeliest tokens that hold this much probability.")
    top_k: PositiveInt | None = Field(None, description="Sample from this many of the likeliest tokens.")

    @property
    def truncates(self) -> bool:
        """Whether top-k or top-p leaves out the unlikely tokens."""
        return bool(self.top_k) or self.top_p < 1

    @model_validator(mode="after")
    def _greedy_is_plain(self) -> Self:
        if self.temperature == 0 and (self.truncates or self.samples > 1):
            raise ValueError("top_p, top_k and several samples have no effect at temperature 0. Raise the temperature")
        return self


class FireConfig(Section):
    """FIRE sampling, which samples each completion's first token at a high temperature."""

    temperature: PositiveFloat = Field(30.0, description="The temperature of the first token.")
    top_k: PositiveInt = Field(16, description="The first token is drawn from this many of the likeliest.")


class RolloutConfig(Sampling):
    """How training samples its completions, and on which engine."""

    samples: PositiveInt = Field(8, description="Completions for each prompt: the size of a group.")
    max_new_tokens: PositiveInt = Field(
        256,
        description="A completion with no stop token by then is truncated. Left unset, a Whisper's "
        "[follows its transcripts](models.md#whisper), and a model that [speaks](speaking.md#formats) gets 20 s.",
    )
    temperature: PositiveFloat = Field(
        1.0, description="The temperature of sampling, and of every log-prob in the loss."
    )
    fire: FireConfig | None = Field(None, description="FIRE sampling: draw each first token hotter than the rest.")
    max_turns: PositiveInt = Field(4, description="With tools: the replies whose calls are run. One more may follow.")
    max_result_tokens: PositiveInt | None = Field(
        None, description="With tools: a turn's results are cut to this. Default: 2048, or the prompt's length if more."
    )
    tool_timeout: PositiveFloat = Field(60.0, description="Seconds for a call of a tool.")
    engine: Literal["builtin", "vllm", "sglang"] = Field("builtin", description="builtin, vllm or sglang.")
    prompts: PositiveInt = Field(16, description="Rows in a step, for sft too.")
    kv_cache_gb: PositiveFloat | None = Field(
        None, description="GiB for keys and values. Default: from the [memory plan](memory.md)."
    )
    cuda_graphs: bool = Field(True, description="On a GPU, the built-in engine replays decode steps as CUDA graphs.")
    max_logprob_gap: PositiveFloat | None = Field(
        None, description="Three steps in a row above this stop the run. Default: 0.001 in float32, 0.1 in bfloat16."
    )
    max_same_answers: Share | None = Field(
        0.9, description="With `consensus` or `ctc`: [stop the run](rewards.md#collapse) once rows' answers agree more."
    )
    sync_every: PositiveInt = Field(1, description="Steps that are sampled from the same weights.")
    url: list[Url] = Field([], description="Servers from `lightrft serve`. Without any, the run starts its engine.")
    overlap: bool = Field(False, description="Servers sample the next batch while this one trains.")
    timeout: PositiveFloat = Field(1800.0, description="Seconds for a server to start, and for each request.")
    sync_folder: str | None = Field(
        None, description="Send weights as files in this folder. Default: [directly](engines.md#weight-sync)."
    )
    tensor_parallel: PositiveInt = Field(1, description="GPUs that vLLM or SGLang shards its model over.")
    memory_share: Share | None = Field(
        None, description="vLLM's or SGLang's share of a GPU. Colocated default: from the [memory plan](memory.md)."
    )
    engine_args: Options = Field({}, description="More arguments for vLLM or SGLang, by their Python names.")

    def result_tokens(self, prompt_tokens: int) -> int:
        """The most tokens between two replies. By default, a second look may be as large as the first."""
        return self.max_result_tokens or max(_RESULT_TOKENS, prompt_tokens)

    @property
    def is_on_policy(self) -> bool:
        """Whether every sample comes from the trainer's own newest weights."""
        return self.engine == "builtin" and self.sync_every == 1

    @model_validator(mode="after")
    def _each_key_has_an_engine(self) -> Self:
        if self.engine == "builtin":
            keys = ["url", "overlap", "timeout", "sync_folder", "tensor_parallel", "memory_share", "engine_args"]
        else:
            keys = [] if self.url else ["overlap", *(["timeout", "sync_folder"] if self.engine == "vllm" else [])]
        for key in keys:
            if not self.is_default(key):
                need = "rollout.engine: vllm or sglang" if self.engine == "builtin" else "servers in rollout.url"
                raise ValueError(f"{key} has no effect without {need}")
        if not self.cuda_graphs and self.engine != "builtin":
            raise ValueError(f"cuda_graphs is for the builtin engine. Give {self.engine} its own option in engine_args")
        if self.fire and self.engine != "builtin":
            raise ValueError(f"{self.engine} has one temperature for a whole sample, so fire needs the builtin engine")
        if self.engine == "vllm" and self.kv_cache_gb and self.memory_share:
            raise ValueError("vLLM ignores memory_share beside kv_cache_gb. Set one of them")
        return self


class EvalConfig(Sampling):
    """How held-out rows are sampled, and how often during training."""

    every: PositiveInt | None = Field(100, description="Steps between evaluations, beside the first and last.")
    patience: PositiveInt | None = Field(
        None, description="Stop training after this many evaluations in a row without a better score."
    )
    best: str | None = Field(
        None,
        min_length=1,
        description="The [metric](experiments.md#the-best-checkpoint) of best-N and patience, such as "
        "noisy/corpus_wer. Default: loss, success or reward.",
    )
    best_mode: Literal["min", "max"] | None = Field(
        None, description="min or max. Default: min for an error rate or a loss, else max."
    )

    @model_validator(mode="after")
    def _mode_needs_a_metric(self) -> Self:
        if self.best_mode and not self.best:
            raise ValueError("best_mode has no effect without a metric in eval.best")
        return self
