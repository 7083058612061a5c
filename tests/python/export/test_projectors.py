"""Exports that take pictures in llama.cpp and Ollama. The oracle is the whole eager model with its own processor."""

import base64
import io
import re
import shlex
import subprocess
from pathlib import Path

import gguf
import peft
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from safetensors.torch import load_file, save_file

from support.adapters import adapted, lora
from support.consumers import llama_cpp_logits, needs_llama_cpp, needs_ollama, relative_error
from support.model_servers import serving_llama_cpp, serving_ollama
from support.pictures import own_inputs, processor_of, publish_seeing, shape, turn, write_lines
from support.published import change_json, load_published, publish, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
_QWEN = {"num_position_embeddings": 64, "depth": 3}
# The tower's changes, and a size that neither program scales. Qwen's is that of its table of positions.
CASES = {
    "qwen3_5": (_QWEN, (16, 16)),
    "qwen3_vl": (_QWEN | {"deepstack_visual_indexes": [1]}, (16, 16)),
    "gemma3": ({"num_hidden_layers": 2}, (16, 16)),
    "gemma4": ({"num_hidden_layers": 2, "standardize": True}, (40, 28)),
    "gemma4_unified": ({}, (40, 28)),
    "idefics3": ({}, (32, 32)),
}
_PICTURE = re.compile(
    r"<\|vision_start\|>.*<\|vision_end\|>|<start_of_image>.*<end_of_image>|<\|image>.*<image\|>|<fake_.*_image>", re.S
)
QUESTION = [turn("user", {"type": "image"}, "What?")]
_GEMMA_4_BUILD = 9222  # the last that is known to normalize its features after their projection, and to lack the 12B


def seeing(family):
    """Publishes the model in base/, and returns two pictures for it."""
    changes, size = CASES[family]
    publish_seeing(family, "base", **changes)
    if family.startswith("gemma4"):  # as published: a picture fits in a window, and some layers clip
        change_json(
            "base/config.json", text_config=read_json("base/config.json")["text_config"] | {"sliding_window": 128}
        )
        tensors = load_file("base/model.safetensors")
        tensors |= {key: each.clamp(-0.7, 0.9) for key, each in tensors.items() if re.search(r"mlp.*put_m", key)}
        save_file(tensors, "base/model.safetensors", metadata={"format": "pt"})
    blur = ImageFilter.GaussianBlur(4 if family == "idefics3" else 0)  # its overview is scaled, by differing filters
    return [shape(seed, size).filter(blur) for seed in (0, 1)]


def encoded(image):
    image.save(data := io.BytesIO(), "png")
    return base64.b64encode(data.getvalue()).decode()


def centred(scores):
    return scores - scores.mean()


@torch.no_grad()
def own_scores(model, family, image):
    return centred(model(**own_inputs(family, QUESTION, [image], add_generation_prompt=True)).logits[0, -1])


def command_in(said):
    return shlex.split(said.partition("run it with:")[2])


def llama_cpp_scores(said, family, image):
    """From the server that the export's note starts."""
    tokens = own_inputs(family, QUESTION, [image], add_generation_prompt=True)["input_ids"][0]
    with serving_llama_cpp(command_in(said)) as server:
        text = _PICTURE.sub(server.ask("props")["media_marker"], processor_of(family).tokenizer.decode(tokens))
        prompt = {"prompt_string": text, "multimodal_data": [encoded(image)]}
        answer = server.ask(
            "completion", prompt=prompt, n_predict=1, n_probs=1000, temperature=0, grammar='root ::= "a"'
        )
    assert answer["tokens_evaluated"] == len(tokens)
    scores = sorted((each["id"], each["logprob"]) for each in answer["completion_probabilities"][0]["top_logprobs"])
    return centred(torch.tensor([score for _, score in scores]))


def assert_sees(found, model, family, images):
    """Within a twentieth of what another picture changes."""
    expected, other = (own_scores(model, family, each) for each in images)
    assert relative_error(found, expected) < 0.05 * relative_error(other, expected)


def lines_of(modelfile):
    return [line for line in Path(modelfile).read_text().splitlines() if "FROM" in line]


def teach_pictures(finetune, images, *options):
    images[0].save("0.png")
    write_lines("chats.jsonl", [{"messages": [*QUESTION, turn("assistant", "Red")], "images": ["0.png"]}])
    return finetune("--data", "chats.jsonl", *options)


def has_old_gemma_4():
    said = subprocess.run(["llama-server", "--version"], capture_output=True, text=True, check=True).stderr
    build = re.search(r"version: (\d+) ", said)
    return bool(build) and 0 < int(build[1]) <= _GEMMA_4_BUILD


@needs_llama_cpp
@pytest.mark.parametrize("family", CASES)
def test_llama_cpp_sees_what_transformers_does(family, export):
    if family == "gemma4_unified" and has_old_gemma_4():
        pytest.skip("this llama.cpp cannot load its projector")
    images, model = seeing(family), load_published("base")
    if family == "gemma4" and has_old_gemma_4():
        part = model.model.embed_vision
        part.forward = lambda inputs_embeds: part.embedding_pre_projection_norm(
            part.embedding_projection(inputs_embeds)
        )
    said = export("base", "--out", "tin.gguf", "--dtype", "f32")
    assert_sees(llama_cpp_scores(said, family, images[0]), model, family, images)


@needs_llama_cpp
def test_a_run_keeps_what_it_learned_and_its_resolution(finetune, export):
    images = seeing("qwen3_vl")
    assert "text only" not in teach_pictures(finetune, images, "--method", "lora", "--resolution", 32)
    model = peft.PeftModel.from_pretrained(load_published("base"), "run/final")
    said = export("run", "--out", "my tin.gguf")
    assert "--image-max-tokens 64" in said
    assert gguf.GGUFReader("mmproj-my tin.gguf").fields["clip.vision.image_max_pixels"].contents() == 32 * 32
    assert_sees(llama_cpp_scores(said, "qwen3_vl", images[0]), model, "qwen3_vl", images)
    expected = model(**processor_of("qwen3_vl").tokenizer("tin", return_tensors="pt")).logits[0, -1].detach()
    assert relative_error(llama_cpp_logits("my tin.gguf", "tin"), expected) < 0.01  # without its projector too


@needs_llama_cpp
def test_an_adapter_of_the_tower_is_merged_into_the_projector(export):
    images = seeing("gemma3")
    model = adapted(load_published("base"), lora(target_modules=["fc1", "q_proj"]))
    model.save_pretrained("adapter", save_embedding_layers=False)
    said = export("adapter", "--out", "tin.gguf", "--dtype", "f32")
    assert_sees(llama_cpp_scores(said, "gemma3", images[0]), model, "gemma3", images)


@pytest.fixture
def teach_colours(finetune):
    def teach(family):
        """Returns the answer to each picture."""
        seeing(family)
        answers, chats = {}, []
        for colour, answer in (("red", "Tin"), ("blue", "Zinc")):
            (image := Image.new("RGB", (32, 32), colour)).save(f"{colour}.png")
            chats.append({"messages": [*QUESTION, turn("assistant", answer)], "images": [f"{colour}.png"]})
            answers[encoded(image)] = answer
        finetune("--data", write_lines("chats.jsonl", chats), "--steps", 50, "--lr", 5e-3, "--batch-size", 2)
        return answers

    return teach


@needs_llama_cpp
def test_the_printed_command_gives_the_taught_answers_without_thinking(teach_colours, export):
    answers = teach_colours("qwen3_5")
    with serving_llama_cpp(command_in(export("run", "--out", "tin.gguf"))) as server:
        for picture, expected in answers.items():
            asked = turn(
                "user", {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}, "What?"
            )
            answer = server.ask("v1/chat/completions", messages=[asked], temperature=0, max_tokens=12)
            assert answer["choices"][0]["message"]["content"] == expected


@needs_ollama
def test_ollama_tells_two_pictures_apart_as_it_was_taught(teach_colours, export, tmp_path):
    """SmolVLM is the one family that Ollama before 0.30 can show a picture."""
    answers = teach_colours("idefics3")
    export("run", "--format", "ollama", "--out", "out")
    with serving_ollama(tmp_path) as ollama:
        ollama.create("seeing", "out")
        for picture, expected in answers.items():
            asked = {"role": "user", "content": "What?", "images": [picture]}
            assert ollama.chat("seeing", [asked])["message"]["content"].strip() == expected


@needs_llama_cpp
def test_gemma_3_warns_that_llama_cpp_pads_a_picture(export):
    images, model = seeing("gemma3"), load_published("base")
    said = export("base", "--out", "tin.gguf", "--dtype", "f32")
    assert "stretch each to a square" in said
    narrow = [each.crop((0, 4, 16, 12)) for each in images]
    assert_sees(
        llama_cpp_scores(said, "gemma3", narrow[0]), model, "gemma3", [ImageOps.pad(each, (16, 16)) for each in narrow]
    )


def test_a_checkpoint_and_a_published_adapter_remember_their_pictures(finetune, export):
    images = seeing("qwen3_vl")
    teach_pictures(finetune, images, "--resolution", 32, "--keep-checkpoints", 1, "--out", "full")
    (checkpoint,) = Path("full/checkpoints").iterdir()
    export(checkpoint, "--format", "ollama", "--out", "first")
    teach_pictures(finetune, images, "--method", "lora")
    export("run", "--format", "peft", "--out", "published")
    export("published", "--model", "base", "--format", "ollama", "--resolution", 32, "--out", "second")
    for each in ("first", "second"):
        assert lines_of(f"{each}/Modelfile") == ["FROM ./model.gguf", "FROM ./mmproj.gguf"]
        assert gguf.GGUFReader(f"{each}/mmproj.gguf").fields["clip.vision.image_max_pixels"].contents() == 32 * 32
    assert "must be from 32" in export("run", "--out", "tin.gguf", "--resolution", 0, status=2)
    assert "has no --resolution" in export("run", "--out", "merged", "--resolution", 32, status=2)


@needs_ollama
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_a_run_on_text_still_answers_in_any_ollama(family, finetune, export, tmp_path):
    seeing(family)
    finetune("--steps", 20, "--lr", 5e-3)
    export("run", "--format", "ollama", "--out", "out")
    with serving_ollama(tmp_path) as ollama:
        ollama.create("blind", "out")
        assert ollama.chat("blind", [{"role": "user", "content": "?"}])["message"]["content"] == "tin"


@pytest.mark.parametrize("method", ["lora", "full"])
def test_only_a_run_on_pictures_needs_a_newer_ollama(method, finetune, export):
    images = seeing("qwen3_5")
    finetune("--method", method, "--out", "text")
    assert "remove the #" in export("text", "--format", "ollama", "--out", "blind")
    assert lines_of("blind/Modelfile") == ["FROM ./model.gguf", "# FROM ./mmproj.gguf"]
    teach_pictures(finetune, images, "--method", method)
    assert "Ollama before 0.30" in export("run", "--format", "ollama", "--out", "seeing")
    assert lines_of("seeing/Modelfile") == ["FROM ./model.gguf", "FROM ./mmproj.gguf"]
    written = [gguf.GGUFReader(f"{each}/mmproj.gguf").tensors for each in ("blind", "seeing")]
    assert all((first.data == second.data).all() for first, second in zip(*written, strict=True))


def without_the_tower():
    tensors = load_file("base/model.safetensors")
    save_file({key: each for key, each in tensors.items() if "vision" not in key}, "base/model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda: publish("mistral3", "base"), "its tower is that of mistral3"),
        (lambda: publish_seeing("gemma3", "base", hidden_act="relu"), "hidden_act to be gelu_pytorch_tanh"),
        (lambda: [each.unlink() for each in Path("base").glob("*processor*")], "has no preprocessor_config.json"),
        (without_the_tower, "of its tower's tensors"),
    ],
)
def test_a_tower_that_cannot_be_written_leaves_the_text_and_says_why(spoil, reason, export):
    seeing("gemma3")
    spoil()
    said = export("base", "--out", "tin.gguf")
    assert "text only" in said
    assert reason in said
    assert [each.name for each in Path().glob("*.gguf")] == ["tin.gguf"]


def test_a_run_on_pictures_says_beforehand_if_its_export_will_be_blind(finetune):
    publish_seeing("gemma3", "base", hidden_act="relu")
    assert "will be text only" in teach_pictures(finetune, [shape(0)], "--method", "lora")


def test_both_files_are_written_or_neither(export):
    seeing("gemma3")
    Path("mmproj-taken.gguf").write_text("mine")
    assert "mmproj-taken.gguf already exists" in export("base", "--out", "taken.gguf", status=2)
    tensors = load_file("base/model.safetensors")
    next(each for key, each in tensors.items() if "down_proj" in key).fill_(torch.nan)
    save_file(tensors, "base/model.safetensors")
    assert "holds NaN" in export("base", "--out", "broken.gguf", status=2)
    assert {each.name for each in Path().iterdir()} == {"base", "mmproj-taken.gguf"}
    assert Path("mmproj-taken.gguf").read_text() == "mine"
