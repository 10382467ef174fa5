"""Join a pretrained Whisper encoder and a chat LLM into a checkpoint with Qwen2-Audio's architecture."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from lightrft.errors import UserError
from lightrft.models.families.qwen2_audio import Qwen2Audio
from lightrft.models.source import load_weights, model_folder, read_config
from lightrft.utils.console import log, quiet_libraries
from lightrft.utils.files import require_unused, written_aside

_ENCODER_KEYS = (
    "num_mel_bins", "d_model", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim",
    "activation_function", "max_source_positions",
)  # fmt: skip
_DECODER_KEYS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "hidden_act", "max_position_embeddings", "rms_norm_eps", "rope_parameters", "bos_token_id", "eos_token_id",
)  # fmt: skip

# Turns each message's parts into one string, for the LLM's own template that follows it.
_FLATTEN_MESSAGES = """\
{%- set flat = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- set flat.text = message['content'] if message['content'] is string else '' -%}
  {%- for part in ([] if message['content'] is string else message['content']) -%}
    {%- if part['type'] == 'audio' or 'audio' in part or 'audio_url' in part -%}
      {%- set flat.text = flat.text + '<|audio_bos|><|AUDIO|><|audio_eos|>' -%}
    {%- else -%}
      {%- set flat.text = flat.text + part['text'] -%}
    {%- endif -%}
  {%- endfor -%}
  {%- set flat.messages = flat.messages + [dict(message, content=flat.text)] -%}
{%- endfor -%}
{%- set messages = flat.messages -%}"""


def compose_model(encoder: str, llm: str, out: Path) -> None:
    """On text the result has the LLM's logits. Its projector is new, so it hears nothing until that is trained."""
    quiet_libraries()
    require_unused(out)
    whisper_config, llm_config = read_config(model_folder(encoder)), read_config(model_folder(llm))
    _check_parts(encoder, whisper_config, llm, llm_config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(llm))
    if not isinstance(tokenizer.chat_template, str):
        raise UserError(f"--llm {llm} has no chat template. Choose its chat or instruct form.")
    tokenizer.add_tokens(list(Qwen2Audio.media_tokens), special_tokens=True)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    whisper_folder = model_folder(encoder, weights=True)
    whisper = load_weights(transformers.WhisperModel, whisper_folder, dtype="auto").encoder
    language = load_weights(transformers.AutoModelForCausalLM, model_folder(llm, weights=True), dtype="auto")

    vocabulary = max(llm_config.vocab_size, len(tokenizer))
    weights = {f"audio_tower.{name}": weight for name, weight in whisper.state_dict().items()}
    weights |= {f"language_model.{name}": weight for name, weight in _as_qwen2(language, vocabulary).items()}
    weights |= _new_projector(whisper, language.get_input_embeddings().weight.detach())
    decoder = {key: getattr(llm_config, key) for key in _DECODER_KEYS if getattr(llm_config, key, None) is not None}
    config = transformers.Qwen2AudioConfig(
        audio_config={key: getattr(whisper_config, key) for key in _ENCODER_KEYS},
        # SGLang accepts no other decoder than qwen2.
        text_config=decoder | {"model_type": "qwen2", "vocab_size": vocabulary, "tie_word_embeddings": False},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
        architectures=["Qwen2AudioForConditionalGeneration"],
        dtype=torch.promote_types(whisper.dtype, language.dtype),
    )
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(whisper_folder, return_attention_mask=True)
    template = _FLATTEN_MESSAGES + tokenizer.chat_template
    with written_aside(out) as folder:
        tensors = {name: weight.contiguous() for name, weight in weights.items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        config.save_pretrained(folder)
        language.generation_config.save_pretrained(folder)
        transformers.Qwen2AudioProcessor(extractor, _as_is(tokenizer), chat_template=template).save_pretrained(folder)
    log(f"Composed {out} from {encoder} and {llm}. Its projector is untrained: list it in model.train.")


def _check_parts(encoder: str, whisper: Any, llm: str, config: Any) -> None:
    if whisper.model_type != "whisper":
        raise UserError(f"--encoder {encoder} is a {whisper.model_type} model. Choose a Whisper model.")
    unlike_qwen2 = any(getattr(config, key, None) for key in ("attention_bias", "mlp_bias", "sliding_window"))
    if config.model_type not in ("llama", "mistral", "qwen2") or unlike_qwen2:
        raise UserError(
            f"--llm {llm} ({config.model_type}) cannot be written as a qwen2 decoder. "
            "Choose a Llama, Mistral or Qwen2 model with no sliding window."
        )


def _as_is(tokenizer: Any) -> Any:
    """Under a class that loads tokenizer.json unchanged, whatever the model's type suggests."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        model_max_length=tokenizer.model_max_length,
        padding_side="left",
        **tokenizer.special_tokens_map,
    )


def _as_qwen2(language: Any, vocabulary: int) -> dict[str, Tensor]:
    """The same function under qwen2's names: zero QKV biases, an output head of its own, rows for new tokens."""
    weights = dict(language.state_dict())
    for name, weight in list(weights.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weights.setdefault(name.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        table = weights[name]
        mean = table.float().mean(0).to(table.dtype)  # its logit is the mean logit, which is never a likely one
        weights[name] = torch.cat([table, mean.expand(vocabulary - len(table), -1)])
    return weights


def _new_projector(whisper: Any, embeddings: Tensor) -> dict[str, Tensor]:
    """Random, and scaled so that a clip's rows begin about as large as a word's."""
    norm = whisper.layer_norm
    feature_norm = (norm.weight.float().square() + norm.bias.float().square()).sum().sqrt().item()
    shape = (embeddings.shape[1], len(norm.weight))
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * embeddings.float().std() / feature_norm
    return {
        "multi_modal_projector.linear.weight": weight.to(norm.weight.dtype),
        "multi_modal_projector.linear.bias": torch.zeros(shape[0], dtype=norm.weight.dtype),
    }
