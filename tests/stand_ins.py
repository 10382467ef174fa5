"""A tiny random model of each family that needs no file and no network.

Each has transformers' real processor class, over a byte-level tokenizer with the family's special tokens and a short
chat template that marks media as the released one does.
"""

import tiny
import transformers
from helpers import noise
from media import picture, video
from tiny import AUDIO_ENCODER, DECODER, END_OF_TEXT, END_OF_TURN, byte_tokenizer, randomized

_CHAT_TOKENS = tiny.SPECIAL[:3]
_VOCABULARY = 320
_TEXT = DECODER | {"vocab_size": _VOCABULARY, "bos_token_id": None, "eos_token_id": END_OF_TURN}
_MROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 1, 1]}
_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_WINDOWS = {"fullatt_block_indexes": [1], "window_size": 56}
_PIXELS = {"shortest_edge": 56 * 56, "longest_edge": 128 * 128}


def _chat_template(**marks):
    """ChatML, with `marks[kind]` in place of each item of media."""
    media = "".join(f"{{% elif part['type'] == '{kind}' %}}{mark}" for kind, mark in marks.items())
    return (
        "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{% for part in message['content'] %}"
        f"{{% if part['type'] == 'text' %}}{{{{ part['text'] }}}}{media}{{% endif %}}"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(named, *others):
    """`named` are the special tokens that a processor reads as attributes, such as `image_token`."""
    return byte_tokenizer([*_CHAT_TOKENS, *named.values(), *others], extra_special_tokens=named)


def _save(folder, model_class, config, processor):
    model = randomized(model_class(config))
    model.generation_config.eos_token_id = [END_OF_TEXT, END_OF_TURN]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _qwen_vl_parts():
    """The tokenizer, chat template and token ids that Qwen2.5-VL and Qwen3-VL have in common."""
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    named |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    tokenizer = _tokenizer(named, "<|vision_pad|>")
    marks = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    return {"tokenizer": tokenizer, "chat_template": _chat_template(**marks)}, ids


def write_qwen_vl(folder):
    text_parts, ids = _qwen_vl_parts()
    config = transformers.Qwen2_5_VLConfig(
        text_config=_TEXT | {"rope_parameters": dict(_MROPE)},
        vision_config=_VISION | _WINDOWS | {"tokens_per_second": 2},
        **ids,
    )
    processor = transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=dict(_PIXELS)),
        video_processor=transformers.Qwen2VLVideoProcessor(size=dict(_PIXELS)),
        **text_parts,
    )
    return _save(folder, transformers.Qwen2_5_VLForConditionalGeneration, config, processor)


def write_qwen3_vl(folder):
    text_parts, ids = _qwen_vl_parts()
    config = transformers.Qwen3VLConfig(
        text_config=_TEXT | {"head_dim": 8, "rope_parameters": _MROPE | {"mrope_interleaved": True}},
        vision_config=_VISION | {"patch_size": 16, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
        **ids,
    )
    processor = transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=dict(_PIXELS), patch_size=16),
        video_processor=transformers.Qwen3VLVideoProcessor(size=dict(_PIXELS)),
        **text_parts,
    )
    return _save(folder, transformers.Qwen3VLForConditionalGeneration, config, processor)


def write_omni(folder):
    """Qwen2.5-Omni's thinker. Like the released one, it takes clips that are longer than Whisper's 30 s."""
    named = {"audio_token": "<|AUDIO|>", "image_token": "<|IMAGE|>", "video_token": "<|VIDEO|>"}
    named |= {f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("audio", "vision") for end in ("bos", "eos")}
    tokenizer = _tokenizer(named, "<|vision_pad|>")
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    config = transformers.Qwen2_5OmniThinkerConfig(
        audio_config=AUDIO_ENCODER | {"output_dim": 32},
        vision_config=_VISION | _WINDOWS,
        text_config=_TEXT | {"rope_parameters": dict(_MROPE)},
        **{f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("audio", "image", "video")},
        audio_start_token_id=ids["audio_bos_token"],
        audio_end_token_id=ids["audio_eos_token"],
        vision_start_token_id=ids["vision_bos_token"],
        vision_end_token_id=ids["vision_eos_token"],
    )
    processor = transformers.Qwen2_5OmniProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=dict(_PIXELS)),
        video_processor=transformers.Qwen2VLVideoProcessor(size=dict(_PIXELS)),
        feature_extractor=transformers.WhisperFeatureExtractor(128, chunk_length=60, return_attention_mask=True),
        tokenizer=tokenizer,
        chat_template=_chat_template(
            audio="<|audio_bos|><|AUDIO|><|audio_eos|>",
            image="<|vision_bos|><|IMAGE|><|vision_eos|>",
            video="<|vision_bos|><|VIDEO|><|vision_eos|>",
        ),
    )
    return _save(folder, transformers.Qwen2_5OmniThinkerForConditionalGeneration, config, processor)


def write_smolvlm(folder):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer({}, "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles)
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=vision | {"image_size": 64, "patch_size": 16},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=END_OF_TEXT,
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    template = _chat_template(image="<image>")
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    return _save(folder, transformers.Idefics3ForConditionalGeneration, config, processor)


# By name: what writes the model into a folder, and the kinds of media that it reads.
FAMILIES = {
    "Qwen2-Audio": (tiny.write_audio_model, ["audio"]),
    "Qwen2.5-Omni": (write_omni, ["audio", "image", "video"]),
    "Qwen2.5-VL": (write_qwen_vl, ["image", "video"]),
    "Qwen3-VL": (write_qwen3_vl, ["image", "video"]),
    "SmolVLM": (write_smolvlm, ["image"]),
    "text": (tiny.write_text_model, []),
}


def write_stand_in(family, folder):
    return FAMILIES[family][0](folder)


def rows_for(family):
    """Three rows: text alone, one item of media, and one of each kind that the family reads."""
    kinds = FAMILIES[family][1]
    first = {"audio": noise(5000), "image": picture(60, 90)}
    second = {"audio": noise(9000, 1), "image": picture(84, 56, 1), "video": video(1)}
    return [
        {"prompt": "No media."},
        {"prompt": "One?"} | {kind: first[kind] for kind in kinds[:1]},
        {"prompt": "What of these?"} | {kind: second[kind] for kind in kinds},
    ]
