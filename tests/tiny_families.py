"""Tiny random models of each family, with the real processors."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import AUDIO_ENCODER, DECODER, VOCABULARY, byte_tokenizer, randomized

VISION = {"hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
DEPTHS = ("num_hidden_layers", "encoder_layers")


def copy_real_files(models_folder, name, folder):
    """A released model's processor and config, without weights. Returns the config, for shrinking."""
    for source in (models_folder / name, models_folder / "qwen-vocab"):
        for file in source.iterdir():
            if file.name not in ("SOURCE.md", "model.safetensors.index.json"):
                shutil.copyfile(file, folder / file.name)
    return json.loads((folder / "config.json").read_text())


def write_weights(folder, config, model_class):
    """Random weights for `config`, beside the folder's own config and generation settings."""
    (folder / "config.json").write_text(json.dumps(config))
    model = randomized(model_class(transformers.AutoConfig.from_pretrained(folder)).float())
    model.save_pretrained(folder / "saved")
    (folder / "saved" / "model.safetensors").rename(folder / "model.safetensors")
    shutil.rmtree(folder / "saved")
    return folder


def _shrink(section, sizes, real_depth=False):
    section |= {key: value for key, value in sizes.items() if not (real_depth and key in DEPTHS)}
    if section.get("rope_scaling"):
        section["rope_scaling"]["mrope_section"] = [2, 1, 1]
    if "head_dim" in section:
        section["head_dim"] = 8


def _shrink_qwen(config, real_depth):
    _shrink(config.get("text_config", config), DECODER, real_depth)
    vision = config["vision_config"]
    vision |= VISION
    if "audio_config" in config:
        _shrink(config["audio_config"], AUDIO_ENCODER | {"output_dim": 32}, real_depth)
    if not real_depth:
        layers = {"fullatt_block_indexes": [1], "deepstack_visual_indexes": [0, 1]}
        vision |= {"depth": 3} | {key: value for key, value in layers.items() if key in vision}
        config.get("text_config", config)["num_hidden_layers"] = 3


def write_qwen2_audio(models_folder, folder, real_depth=False):
    config = copy_real_files(models_folder, "Qwen2-Audio-7B-Instruct", folder)
    _shrink(config["audio_config"], AUDIO_ENCODER, real_depth)
    _shrink(config["text_config"], DECODER, real_depth)
    write_weights(folder, config, transformers.Qwen2AudioForConditionalGeneration)
    # transformers 5.17 saves a new model under other names than the released ones.
    return _renamed(folder, lambda name: name.replace("language_model.model.model.", "language_model.model."))


def _renamed(folder, rename):
    file = folder / "model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(file).items()}, file)
    return folder


def write_qwen_vl(models_folder, folder, name, real_depth=False):
    config = copy_real_files(models_folder, name, folder)
    _shrink_qwen(config, real_depth)
    return write_weights(folder, config, getattr(transformers, config["architectures"][0]))


def write_omni_thinker(models_folder, folder, real_depth=False):
    """As fine-tunes of the thinker alone are published: no talker, and no `thinker.` before a name."""
    config = copy_real_files(models_folder, "Qwen2.5-Omni-3B-derived", folder)
    _shrink_qwen(config, real_depth)
    write_weights(folder, config, transformers.Qwen2_5OmniThinkerForConditionalGeneration)
    return _renamed(folder, lambda name: name.removeprefix("thinker."))


def write_omni(models_folder, folder, real_depth=False):
    config = copy_real_files(models_folder, "Qwen2.5-Omni-7B", folder)
    _shrink_qwen(config["thinker_config"], real_depth)
    _shrink(config["talker_config"], DECODER | {"embedding_size": 32}, real_depth)
    vocoder = config["token2wav_config"]
    vocoder["bigvgan_config"]["upsample_initial_channel"] = 64
    vocoder["dit_config"] |= {"hidden_size": 16, "num_attention_heads": 2, "head_dim": 8, "emb_dim": 8}
    # A random talker also draws the special codes that a trained one never does.
    vocoder["dit_config"]["num_embeds"] = config["talker_config"]["vocab_size"]
    vocoder["dit_config"] |= {"enc_channels": [8, 8, 8, 8, 24]} | ({} if real_depth else {"num_hidden_layers": 1})
    voice = {"bos_token": 151870, "cond": torch.ones(1, 192), "ref_mel": torch.ones(1, 20, 80)}
    torch.save({"Chelsie": voice}, folder / "spk_dict.pt")
    return write_weights(folder, config, transformers.Qwen2_5OmniForConditionalGeneration)


def write_smolvlm(real_files, folder):
    for file in (*real_files.glob("*.json"), *real_files.glob("*.txt")):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((folder / "config.json").read_text())
    _shrink(config["text_config"], DECODER)
    config["vision_config"] |= SIGLIP
    return write_weights(folder, config, transformers.Idefics3ForConditionalGeneration)


def _template(kind):
    return (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% for part in m['content'] %}"
        f"{{{{ part['text'] if part['type'] == 'text' else '{kind}' }}}}{{% endfor %}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def write_llava(folder):
    """An image-text model that has no family."""
    tokenizer = byte_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>"])
    config = transformers.LlavaConfig(
        vision_config=SIGLIP | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
        text_config=DECODER | {"model_type": "llama", "vocab_size": VOCABULARY},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    randomized(transformers.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, chat_template=_template("<image>"), **options).save_pretrained(
        folder
    )
    return folder


def write_audio_flamingo(folder):
    """An audio-text model that has no family."""
    tokenizer = byte_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<sound>"])
    config = transformers.AudioFlamingo3Config(
        audio_config=SIGLIP | {"num_mel_bins": 80},
        text_config=DECODER | {"model_type": "qwen2", "vocab_size": VOCABULARY},
        audio_token_id=tokenizer.convert_tokens_to_ids("<sound>"),
    )
    randomized(transformers.AudioFlamingo3ForConditionalGeneration(config)).save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(80, return_attention_mask=True)
    transformers.AudioFlamingo3Processor(extractor, tokenizer, _template("<sound>")).save_pretrained(folder)
    return folder
