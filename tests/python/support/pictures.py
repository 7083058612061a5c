"""Tiny models that see, with their families' real processors and chat templates; and pictures of shapes."""

import functools
import importlib.metadata
import json
import random
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from support.published import MULTIMODAL, lively, traits
from support.tiny_model import tiny_model, tiny_tokenizer

COLOURS = ("red", "green", "blue", "yellow")
_VOCABULARY = 288
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_PIXELS = {"patch_size": 2, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 4096}}
_QWEN = (_QWEN_TOKENS, ("<|im_end|>", "<|im_start|>"), "Qwen2VL", _QWEN_PIXELS, {})
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# The template's name in trl, the named tokens, those of turns with the closing one first, the image processor with
# its options, and the processor's options.
_FAMILIES = {
    "qwen3_5": ("qwen3_5_nothink", *_QWEN),
    "qwen3_vl": ("qwen3_vl", *_QWEN),
    "gemma3": (
        "gemma3",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        ("<end_of_turn>", "<start_of_turn>"),
        "Gemma3",
        {"size": {"height": 16, "width": 16}},
        {"image_seq_length": 16},
    ),
    "gemma4": (
        "gemma4",
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>"},
        ("<turn|>", "<|turn>", "<|video|>"),
        "Gemma4",
        {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        {},
    ),
    "idefics3": (
        "smolvlm",
        {"image_token": "<image>"},
        ("<end_of_utterance>", "<|im_start|>", "<fake_token_around_image>", "<global-img>", *_TILES, "\n\n"),
        "Idefics3",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        {"image_seq_len": 4},
    ),
}
_FAMILIES["gemma4_unified"] = (*_FAMILIES["gemma4"][:3], "Gemma4Unified", *_FAMILIES["gemma4"][4:])
SEEING = tuple(_FAMILIES)
_SIGLIP = MULTIMODAL["gemma3"]["vision_config"] | {"image_size": 16, "intermediate_size": 24}
_TOWERS = MULTIMODAL | {
    "gemma3": {"vision_config": _SIGLIP, "mm_tokens_per_image": 16},
    "gemma4": {
        "vision_config": MULTIMODAL["gemma4"]["vision_config"]
        | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 64, "use_clipped_linears": True}
    },
    "gemma4_unified": {
        "vision_config": MULTIMODAL["gemma4_unified"]["vision_config"]
        | {"pooling_kernel_size": 2, "mm_posemb_size": 64}
    },
    "idefics3": {"vision_config": _SIGLIP, "scale_factor": 2, "pad_token_id": 1},
}


@functools.cache
def processor_of(family):
    """Without its parts for videos and sound, which need torchvision."""
    template, named, turns, kind, pixels, options = _FAMILIES[family]
    template = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()
    plain = tiny_tokenizer(adds_bos=False)
    plain.add_tokens([*named.values(), *turns], special_tokens=True)
    tokens = {"bos_token": plain.bos_token, "eos_token": turns[0], "pad_token": plain.pad_token}
    tokenizer = type(plain)(
        tokenizer_object=plain.backend_tokenizer, chat_template=template, extra_special_tokens=named, **tokens
    )
    if not transformers.is_torchvision_available() and family == "gemma4_unified":
        pytest.skip("its processor needs torchvision")
    own = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
    lenient = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(own.get_attributes()) | {"tokenizer": tokenizer}
    with tempfile.TemporaryDirectory() as folder:  # so that transformers chooses Pillow or torchvision, as for a user
        settings = pixels | {"image_processor_type": f"{kind}ImageProcessor"}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
        parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder)
    return lenient(**parts, **options, chat_template=template)


def publish_seeing(family, folder, *, is_lively=True, **of_the_tower):
    processor, (kind, changes) = processor_of(family), traits("llama" if family == "idefics3" else family)
    tokenizer = processor.tokenizer
    changes |= {"vocab_size": _VOCABULARY, "max_position_embeddings": 1024, "eos_token_id": tokenizer.eos_token_id}
    if family.startswith("gemma4"):
        changes |= {"vocab_size_per_layer_input": _VOCABULARY, "use_bidirectional_attention": "vision"}
        changes["pad_token_id"] = 0  # as published, and as llama.cpp takes it to be
    if family == "idefics3":
        changes["attention_bias"] = False  # as published
    text = tiny_model("qwen3" if family == "qwen3_vl" else kind, **changes).config
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(each) for name, each in _FAMILIES[family][1].items()}
    if family == "gemma3":
        ids = {name.replace("_id", "_index"): each for name, each in ids.items()}
    parts = {"text_config": text.to_dict() | {"model_type": kind}, "tie_word_embeddings": text.tie_word_embeddings}
    towers = json.loads(json.dumps(_TOWERS[family]))
    towers["vision_config"] |= of_the_tower
    config = transformers.AutoConfig.for_model(family, **parts, **ids, **towers)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    (lively(model) if is_lively else model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps(_FAMILIES[family][-1]))
    return Path(folder)


def shape(seed, size=(24, 16), colour=None):
    """An ellipse or a rectangle, somewhere on grey."""
    draw = random.Random(seed)
    image = Image.new("RGB", size, (draw.randrange(90, 170),) * 3)
    box = [draw.uniform(*share) * side for share in ((0, 0.25), (0.75, 1)) for side in size]
    canvas = ImageDraw.Draw(image)
    draw.choice((canvas.ellipse, canvas.rectangle))(box, colour or COLOURS[seed % len(COLOURS)])
    return image


def turn(role, *parts):
    return {
        "role": role,
        "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts],
    }


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in records))
    return Path(path)


def own_inputs(family, messages, images, **options):
    """As the family's processor makes them."""
    processor = processor_of(family)
    text = processor.apply_chat_template(messages, tokenize=False, **options)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
