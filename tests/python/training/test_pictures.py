"""Training on pictures, and asking about them. The oracle is the whole eager model with its own processor."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tinsmith.audit import mps_audit
from tinsmith.cli import main
from tinsmith.data.rows.cache import cache_folder
from tinsmith.data.sources import read_source
from tinsmith.errors import UsageError
from tinsmith.generation.architecture import Architecture
from tinsmith.language.task import load_language_task
from tinsmith.models.layer_names import text_name
from tinsmith.models.patching.replaying import layers_of, replay_layers
from tinsmith.models.published import published_config
from tinsmith.models.sight import FIRST_PICTURE, inputs
from tinsmith.models.wrappers import names_a_tower
from tinsmith.runs.settings import Settings

from support import forks
from support.pictures import COLOURS, SEEING, own_inputs, publish_seeing, shape, turn, write_lines
from support.published import change_json, load_published, publish
from support.runs import losses
from support.tiny_model import save_tiny_model

PICTURE = {"type": "image"}
IMAGES = [shape(0, (24, 16)), shape(1, (12, 28)), shape(2, (16, 16))]
# With the pictures that each shows. The short ones share a row when they are packed.
CHATS = [
    (
        [
            turn("user", "Look", PICTURE, "and", PICTURE, "Which is wider, and by about how much?"),
            turn("assistant", "One"),
        ],
        [0, 1],
    ),
    ([turn("user", PICTURE, "?"), turn("assistant", "Blue")], [2]),
    ([turn("user", "Hi"), turn("assistant", "Yes")], []),
    ([turn("user", "?", PICTURE), turn("assistant", "Green")], [1]),
]


@pytest.fixture(autouse=True)
def chats(offline_in_a_scratch_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TINSMITH_CACHE_DIR", str(tmp_path / "cache"))
    for number, image in enumerate(IMAGES):
        image.save(f"{number}.png")
    return write_lines(
        "chats.jsonl", [{"messages": each, "images": [f"{n}.png" for n in shown]} for each, shown in CHATS]
    )


@pytest.fixture
def command(capsys):
    def run(words, *more, status=0):
        capsys.readouterr()
        found = main([*words.split(), *more, *["--device", "cpu"] * (not words.startswith("data"))])
        said = capsys.readouterr()
        assert found == status, said.err
        return said

    return run


def task_of(data="chats.jsonl", **options):
    settings = Settings("base", Path(data), **{"device": "cpu", "dtype": "fp32", "held_out": 0} | options)
    return load_language_task(settings, read_source(Path(data), objective=settings.objective))


def own_loss(family, whole, messages, shown):
    """The sum over the last answer and the token that closes it."""
    images = [IMAGES[each] for each in shown]
    given = own_inputs(family, messages, images)
    tokens = given["input_ids"][0]
    start = own_inputs(family, messages[:-1], images, add_generation_prompt=True)["input_ids"].shape[1]
    end = int((tokens == whole.config.get_text_config().eos_token_id).nonzero()[-1]) + 1
    logits = whole(**given, use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits[start - 1 : end - 1], tokens[start:end], reduction="sum")


def assert_close(found, expected, name=""):
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-7, name


@pytest.mark.parametrize("family", SEEING)
def test_the_loss_and_the_gradients_are_those_of_the_whole_model(family):
    whole = load_published(publish_seeing(family, "base"), attn_implementation="eager")
    expected = sum(own_loss(family, whole, *each) for each in CHATS)
    expected.backward()
    gradients = {text_name(name): each.grad for name, each in whole.named_parameters()}
    task = task_of(method="full", activation_checkpointing="on")
    replay_layers(task.model)
    assert not names_a_tower(task.model.state_dict())
    rows, model = range(len(CHATS)), task.model.train()
    assert task._scorer.packs
    assert task._dataset.train.batch(rows, packed=True, fine=True).positions is not None
    for task._scorer.packs in (False, True, True, True):  # a tape is recorded, checked and then replayed
        model.zero_grad()
        (loss := task.batch(rows).summed_loss()).backward()
        assert_close(loss, expected)
        for name, parameter in model.named_parameters():
            assert_close(parameter.grad, gradients[text_name(name)], name)
    assert layers_of(model).tapes or family == "gemma4_unified"


@pytest.mark.parametrize("family", SEEING)
def test_generate_answers_as_the_whole_model_does(family, command, monkeypatch):
    whole, questions = load_published(publish_seeing(family, "base")), ("Why?", "And what is on the second one?")
    expected = []
    for question in questions:
        given = own_inputs(family, [turn("user", PICTURE, PICTURE, question)], IMAGES[:2], add_generation_prompt=True)
        tokens = whole.generate(**given, max_new_tokens=8, do_sample=False, repetition_penalty=1.3)
        expected.append(tokens[0, given["input_ids"].shape[1] :].tolist())
    asking = "generate --model base --image 0.png --image 1.png --json --max-new-tokens 8 --repetition-penalty 1.3"
    if family.endswith("3") or family == "qwen3_vl":  # as on MPS
        monkeypatch.setattr("tinsmith.generation.generator.Architecture", lambda model, _: Architecture(model, True))
    said = command(asking, *(f"--prompt={each}" for each in questions))
    assert [json.loads(line)["tokens"] for line in said.out.splitlines()] == expected


def test_an_adapter_on_quantized_weights_resumes_exactly_and_keeps_its_sight(command):
    publish_seeing("qwen3_5", "base")
    run = "finetune --model base --data chats.jsonl --method lora --quantize nf4 --lr 1e-2 --batch-size 2 --steps 4"
    run += " --dtype fp32"  # an export rounds NF4's values to the run's dtype, and `eval` to its own
    assert "encoding 3 pictures" in command(f"{run} --out straight --save-every 2 --keep-checkpoints 3").err
    shutil.copytree("straight", "stopped", ignore=shutil.ignore_patterns("final", "step-*4", "summary.json"))
    shutil.copytree("stopped", "changed")
    shutil.rmtree(cache_folder(""))
    assert "resuming after step 2" in command("finetune --out stopped --resume").err
    first, second = (load_file(f"{each}/final/adapter_model.safetensors") for each in ("straight", "stopped"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    scores = json.loads(command("eval --model straight --data chats.jsonl --json").out)
    assert scores["loss"] < scores["base"]["loss"]
    for form in ("hf", "mlx"):
        command(f"export straight --format {form} --quantize nf4 --out {form}")
        assert Path(form, "preprocessor_config.json").is_file()
        merged = load_published(form)
        assert_close(
            sum(own_loss("qwen3_5", merged, *each) for each in CHATS) / scores["tokens"], torch.tensor(scores["loss"])
        )

    shape(7, IMAGES[0].size).save("0.png")
    assert "does not give the rows" in command("finetune --out changed --resume", status=2).err


def test_an_adapter_fits_the_whole_model_in_peft(command):
    publish_seeing("gemma3", "base")
    command("finetune --model base --data chats.jsonl --method lora --lr 1e-2 --steps 2 --out run")
    scores = json.loads(command("eval --model run --data chats.jsonl --json --no-base").out)
    whole = peft.PeftModel.from_pretrained(load_published("base"), "run/final")
    assert_close(
        sum(own_loss("gemma3", whole, *each) for each in CHATS) / scores["tokens"], torch.tensor(scores["loss"])
    )
    assert "mlx_vlm.generate" in command("export run --format mlx --out mlx").err
    assert names_a_tower(load_published("mlx").state_dict())


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_answers_of_a_pair_both_see_its_picture(family, command):
    whole, asked = load_published(publish_seeing(family, "base")), turn("user", PICTURE, "Which?")
    answers = {"chosen": [turn("assistant", "Red")], "rejected": [turn("assistant", "Not red")]}
    write_lines("pairs.jsonl", [{"prompt": [asked], "images": [f"{each}.png"], **answers} for each in (0, 1)])
    task = task_of("pairs.jsonl", method="lora", objective="dpo")
    expected = [
        [-own_loss(family, whole, [asked, *each], [shown]).item() for each in answers.values()] for shown in (0, 1)
    ]
    assert_close(task.baselines.log_probs(task, [0, 1], False), torch.tensor(expected))
    command("finetune --model base --data pairs.jsonl --method lora --objective kto --steps 1 --out run")


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_orpo_imitates_the_text_of_a_prompt_and_not_its_picture(family):
    whole, asked = load_published(publish_seeing(family, "base")), turn("user", "See", PICTURE, "Which?")
    answers = {"chosen": [turn("assistant", "Red")], "rejected": [turn("assistant", "Not red")]}
    write_lines("pairs.jsonl", [{"prompt": [asked], "images": [f"{each}.png"], **answers} for each in (0, 1)])
    expected = []
    for image in IMAGES[:2]:
        given = own_inputs(family, [asked, *answers["chosen"]], [image])
        tokens = given["input_ids"][0]
        end = int((tokens == whole.config.get_text_config().eos_token_id).nonzero()[-1]) + 1
        each = torch.nn.functional.cross_entropy(whole(**given).logits[0, : end - 1], tokens[1:end], reduction="none")
        expected.append(each[tokens[1:end] != whole.config.image_token_id])
    task = task_of("pairs.jsonl", method="lora", objective="orpo", beta=1e-9)
    task.baselines.survey(task, [[0, 1]], False)
    assert_close(task.batch([0, 1]).summed_loss() / 2, torch.cat(expected).mean())


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_the_tower_and_a_step_pass_the_audit(family):
    publish_seeing(family, "base")
    with mps_audit() as audit:
        task_of(method="lora").batch(range(len(CHATS))).summed_loss().backward()
    findings = audit.findings
    if torch.__version__ < "2.16":  # plans count a narrow tower's scores, and torchvision resizes on the host
        findings = [each for each in findings if each.kind != "stored-scores" and "torchvision" not in str(each)]
    assert not findings


def test_two_processes_follow_one(command):
    publish_seeing("qwen3_5", "base")
    options = "--model base --data chats.jsonl --method full --dtype fp32 --lr 1e-3 --batch-size 4 --steps 3"
    statuses, outputs = forks.as_torchrun(
        2, [*options.split(), "--device", "cpu", "--parallel", "fsdp", "--out", "run"]
    )
    assert statuses == [0, 0], outputs
    command(f"finetune {options} --out alone")
    assert losses("run") == pytest.approx(losses("alone"), rel=1e-3)


def test_qwen3_5_9b_with_a_photo_in_each_row_plans_inside_a_16_gb_mac(capsys):
    tiny, text = (
        transformers.AutoConfig.from_pretrained(publish_seeing("qwen3_5", "base")),
        published_config("Qwen3.5-9B"),
    )
    ids = {name: each for name, each in tiny.to_dict().items() if name.endswith("_token_id")}
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
    transformers.Qwen3_5Config(
        text_config=text.to_dict(), vision_config=tower, dtype="bfloat16", **ids
    ).save_pretrained("base")
    Path("base/model.safetensors").unlink()
    change_json("base/preprocessor_config.json", patch_size=16, size={"shortest_edge": 65536, "longest_edge": 16777216})
    shape(0, (4032, 3024)).save("photo.jpg")
    write_lines(
        "photos.jsonl", [{"question": f"{n}?" * 50, "answer": "a" * 300, "image": "photo.jpg"} for n in range(8)]
    )

    recipe = "--method lora --quantize nf4 --batch-size 1 --activation-checkpointing on"
    assert main(f"plan --model base --data photos.jsonl {recipe} --mac 16 --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


def test_the_plan_counts_a_tower_that_needs_more_than_the_training(monkeypatch):
    publish_seeing("gemma3", "base")
    monkeypatch.setattr("tinsmith.models.sight.tower._HELD_STATES", 1 << 18)  # of 16 patches, 16 wide, in fp32
    assert task_of().plan.choice.needs.peak > 1 << 28


@pytest.mark.skipif(transformers.is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_names_the_extra(command):
    publish("gemma4_unified", "base")
    assert "tinsmith[pictures]" in command("generate --model base --prompt ? --image 0.png", status=2).err


def test_a_row_is_never_cut_inside_a_picture():
    publish_seeing("idefics3", "base")
    later = [turn("user", "Hi"), turn("assistant", "Yes"), turn("user", PICTURE), turn("assistant", "Red")]
    write_lines("late.jsonl", [{"messages": later, "images": ["0.png"]}])
    whole = task_of("late.jsonl")._dataset.train.example(0).tokens
    first, *_, last = (whole >= FIRST_PICTURE).nonzero()[0].tolist()
    for length, kept in ((first + 5, first), (last, first), (last + 1, last + 2)):
        assert task_of("late.jsonl", seq_len=length)._dataset.train.example(0).tokens.tolist() == whole[:kept].tolist()


def test_a_large_picture_is_scaled_down_only_where_that_saves_tokens(command):
    shape(0, (96, 48)).save("wide.png")
    write_lines("wide.jsonl", [{"question": "?", "answer": "Red", "image": "wide.png"}])
    for family, tokens in (("qwen3_vl", 66), ("gemma3", 16)):
        said = command(f"data wide.jsonl --model {publish_seeing(family, family)} --resolution 32 --show 1").out
        assert f"(picture: {tokens} tokens)" in said
        assert ("scaled 1 of the pictures down" in said) == (family == "qwen3_vl")


def test_a_result_sees_pictures_at_its_runs_resolution(command):
    shape(0, (96, 48)).save("wide.png")
    write_lines("wide.jsonl", [{"question": "?", "answer": "Red", "image": "wide.png"}])
    publish_seeing("qwen3_vl", "base")
    command("finetune --model base --data wide.jsonl --resolution 32 --steps 1 --out run")
    for words in ("generate --prompt ? --image wide.png --max-new-tokens 1", "eval --data wide.jsonl"):
        assert "area of 32 x 32" in command(f"{words} --model run").err
        assert "area of 48 x 48" in command(f"{words} --model run --resolution 48").err


def test_a_model_without_a_tower_is_refused(command):
    save_tiny_model("text")
    refusal = "chats.jsonl, line 1: there is a picture, but text has no vision tower"
    assert refusal in command("finetune --model text --data chats.jsonl --out run", status=2).err
    assert "text has no vision tower" in command("generate --model text --prompt ? --image 0.png", status=2).err


def test_the_probe_finds_what_is_not_handed_on(monkeypatch):
    publish_seeing("gemma3", "base")
    monkeypatch.setattr(inputs, "_TYPE_KEYWORDS", ())
    with pytest.raises(UsageError, match=re.escape("does not know (attention_mask)")):
        task_of()


def test_a_tiny_model_learns_the_colours_of_shapes_that_it_has_not_seen(command):
    publish_seeing("qwen3_vl", "base", is_lively=False)
    for seed in range(72):
        shape(seed, (8, 8)).save(f"shape{seed}.png")
    write_lines(
        "shapes.jsonl", [{"question": "?", "answer": COLOURS[n % 4], "image": f"shape{n}.png"} for n in range(64)]
    )
    command("finetune --model base --data shapes.jsonl --method full --lr 3e-3 --steps 80 --batch-size 8 --out run")
    answers = [
        command(f"generate --model run --prompt ? --image shape{seed}.png").out.strip() for seed in range(64, 68)
    ]
    assert answers == [*COLOURS]
