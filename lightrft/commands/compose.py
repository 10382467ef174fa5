"""Join an LLM to a Whisper encoder, in Qwen2-Audio's architecture, or to a codec whose tokens it is to write."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightrft.config.data import DataConfig
from lightrft.config.model import ModelConfig
from lightrft.data.dataset import Dataset
from lightrft.errors import UserError
from lightrft.models.checkpoints.source import load_weights, model_folder, read_config
from lightrft.models.codecs import Mimi, open_codec
from lightrft.models.families import load_family
from lightrft.models.families.qwen2_audio import Qwen2Audio
from lightrft.models.families.text import Text
from lightrft.models.families.text_to_speech import ComposedSpeech
from lightrft.models.policy import Policy
from lightrft.utils.cache import digest
from lightrft.utils.console import log, quiet_libraries
from lightrft.utils.files import require_unused, staged_folder, writing

_MAX_CENTRING_ROWS = 1500  # their encoder outputs are all in memory at once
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


def compose_model(encoder: str, llm: str, out: Path, centre_on: str | None = None) -> None:
    """Write a Qwen2-Audio checkpoint that has the LLM's logits on text, and a new, untrained projector.

    `centre_on` names a data source on whose clips the encoder's outputs get a mean of 0.
    """
    quiet_libraries()
    require_unused(out)
    whisper_config, llm_config = read_config(model_folder(encoder)), read_config(model_folder(llm))
    _validate_parts(encoder, whisper_config, llm, llm_config)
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
    with writing(out, "Nothing else was changed."), staged_folder(out) as folder:
        tensors = {name: weight.contiguous() for name, weight in weights.items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        config.save_pretrained(folder)
        language.generation_config.save_pretrained(folder)
        processor = transformers.Qwen2AudioProcessor(extractor, _generic_tokenizer(tokenizer), chat_template=template)
        processor.save_pretrained(folder)
        if centre_on is not None:
            _centre_encoder(folder, centre_on)
    log(f"Composed {out} from {encoder} and {llm}. Its projector is untrained: list it in model.train.")


@torch.no_grad()
def compose_speech_model(codec_path: str, llm: str, out: Path, codebooks: int | None = None) -> None:
    """Write the LLM with a new, untrained token for each of the codec's codes. The codec is only named in it."""
    quiet_libraries()
    require_unused(out)
    settings = ModelConfig(path=llm, device="cpu")
    codec, family = open_codec(codec_path, settings, codebooks), load_family(settings)
    if type(family) is not Text:
        raise UserError(f"--llm {llm} is no language model of text alone.")
    tokenizer, count = family.tokenizer, codec.slots * codec.codebook_size
    first_new = len(tokenizer)
    codes = map(ComposedSpeech.code_token.format, range(count))
    tokenizer.add_tokens([ComposedSpeech.start_token, ComposedSpeech.end_token, *codes], special_tokens=True)
    name = str(codec.folder.absolute()) if Path(codec_path).expanduser().is_dir() else codec_path
    options = {"codec": name, "codebooks": codec.slots if isinstance(codec, Mimi) else None}
    tokenizer.init_kwargs["speech_options"], tokenizer.chat_template = options, None

    model = family.load(model_folder(llm, weights=True), dtype="auto")
    model.resize_token_embeddings(max(len(tokenizer), family.text_config.vocab_size), mean_resizing=False)
    generator = torch.Generator().manual_seed(0)
    for table in dict.fromkeys((model.get_input_embeddings().weight, model.get_output_embeddings().weight)):
        # As far apart as words are. Nearer together, the model needs about twice the steps to tell the codes apart.
        words, noise = table[:first_new].float(), torch.randn(table[first_new:].shape, generator=generator)
        table[first_new:] = words.mean(0) + words.std(0) * noise
    with writing(out, "Nothing else was changed."), staged_folder(out) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    log(
        f"Composed {out} from {llm} and {codec_path}, at {codec.token_rate:g} tokens a second. Its "
        f"{count:,} speech tokens are untrained: teach them by sft, without LoRA, which leaves embeddings as they are."
    )


@torch.no_grad()
def _centre_encoder(folder: Path, source: str) -> None:
    """Subtract the encoder's mean output on the source's clips, and start the projector at the mean word embedding.

    Whisper's outputs share a mean five times as large as what tells everyday sounds apart. Left in, it turns each
    update of the projector into the same shift of every clip. No label is read.
    """
    family = load_family(ModelConfig(path=str(folder), device="cpu"))
    dataset = Dataset(source, "--centre-on", DataConfig(crop_audio=True), family)
    model = Policy(family).model
    rows = dataset.usable[:: math.ceil(len(dataset.usable) / _MAX_CENTRING_ROWS)]
    features: dict[Any, Tensor] = {}  # [tokens, width], once for each clip, however many rows have it
    cropped = 0
    for index in rows:
        try:
            prompt = dataset.prompt(index)
        except UserError as error:
            raise UserError(f"--centre-on {source}, row {index + 1}: {error}") from None
        for clip, item in zip(prompt.media, family.items(prompt), strict=True):
            key = clip.source, digest([clip.data])
            if key not in features:
                features[key] = family.encode(model, item)
                cropped += clip.cropped
    if not features:
        raise UserError(f"--centre-on {source} has no clips. Name rows that have an 'audio' column.")

    file, scratch = folder / "model.safetensors", folder / "model.partial"
    weights = load_file(file)
    weights["audio_tower.layer_norm.bias"] -= torch.cat(list(features.values())).mean(0)
    weights["multi_modal_projector.linear.bias"][:] = model.get_input_embeddings().weight.mean(0)
    save_file(weights, scratch, metadata={"format": "pt"})  # the loaded weights may still map `file`
    scratch.replace(file)
    note = f" {cropped:,} of the clips were cropped to {family.longest_audio:g} s." if cropped else ""
    log(f"Centred the encoder on {len(features):,} clips, from {len(rows):,} of {len(dataset.rows):,} rows.{note}")


def _validate_parts(encoder: str, whisper: Any, llm: str, config: Any) -> None:
    if whisper.model_type != "whisper":
        raise UserError(f"--encoder {encoder} is a {whisper.model_type} model. Choose a Whisper model.")
    unlike_qwen2 = any(getattr(config, key, None) for key in ("attention_bias", "mlp_bias", "sliding_window"))
    if config.model_type not in ("llama", "mistral", "qwen2") or unlike_qwen2:
        raise UserError(
            f"--llm {llm} ({config.model_type}) cannot be written as a qwen2 decoder. "
            "Choose a Llama, Mistral or Qwen2 model with no sliding window."
        )


def _generic_tokenizer(tokenizer: Any) -> Any:
    """Wrap the tokenizer in a class that loads tokenizer.json unchanged, whatever the model's type suggests."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        model_max_length=tokenizer.model_max_length,
        padding_side="left",
        **tokenizer.special_tokens_map,
    )


def _as_qwen2(language: Any, vocabulary: int) -> dict[str, Tensor]:
    """Convert an LLM's weights to qwen2's layout: zero QKV biases, an untied output head, rows for new tokens."""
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
    """Initialise the projector at random, scaled so that audio embeddings begin about as large as words'."""
    norm = whisper.layer_norm
    feature_norm = (norm.weight.float().square() + norm.bias.float().square()).sum().sqrt().item()
    shape = (embeddings.shape[1], len(norm.weight))
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * embeddings.float().std() / feature_norm
    return {
        "multi_modal_projector.linear.weight": weight.to(norm.weight.dtype),
        "multi_modal_projector.linear.bias": torch.zeros(shape[0], dtype=norm.weight.dtype),
    }
