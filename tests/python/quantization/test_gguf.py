"""GGUF files, as the gguf package reads them and as llama.cpp runs them."""

import json
import os
import shutil
import subprocess
import sys
import weakref

import gguf
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import tinsmith
from tinsmith.cli import main
from tinsmith.errors import UsageError
from tinsmith.export.gguf import check_gguf, write_gguf

from support.tiny_model import CHAT_TEMPLATE, SPECIAL_TOKENS, tiny_model, tiny_tokenizer

needs_llama_cpp = pytest.mark.skipif(
    not (all(map(shutil.which, ("llama-tokenize", "llama-debug", "llama-simple"))) or os.environ.get("CI")),
    reason="llama.cpp's programs are not on PATH",
)

# Model-written, with what tokenizers differ in: runs of digits and of spaces, contractions, case and other scripts.
TEXT = "The tinsmith's 12345 kettles cost $67.80;  he'LL mend\n\nTinCans/pots in Zürich, 東京 and   elsewhere 🙂"
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SCALED = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama-3": (
        "llama",
        {
            "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
            "tie_word_embeddings": True,
        },
    ),
    "mistral": (
        "mistral",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}, "intermediate_size": 100},
    ),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}


def lively(model_type="llama", **changes):
    """With no parameter left at 0 or 1, and attention sharp enough for positions to matter."""
    model, generator = tiny_model(model_type, **changes).eval().requires_grad_(False), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter += 0.15 * torch.randn(parameter.shape, generator=generator)
    return model


def export(folder, model, tokenizer, kind="f16", stop_ids=()):
    write_gguf(folder / "model.gguf", model.config, tokenizer, stop_ids, reversed(model.state_dict().items()), kind)
    return folder / "model.gguf"


def run(*command, text=""):
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True, timeout=120).stdout


def byte_level(*splitters, use_regex=False, ignore_merges=False):
    """Its merges were learned without splitting, so that any other way to split gives other tokens."""
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, initial_alphabet=alphabet, special_tokens=list(SPECIAL_TOKENS), show_progress=False
    )
    backend.train_from_iterator([TEXT[start : start + 4] for start in range(len(TEXT))], trainer)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splitters, last]), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def split_by(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def qwen(_):
    model = json.loads(byte_level().backend_tokenizer.to_str())["model"]
    return transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), eos_token="</s>")


def sentence_piece(folder):
    options = {"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "normalization_rule_name": "identity"}
    prefix = str(folder / "tokenizer")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT[:-20]]), model_prefix=prefix, minloglevel=2, **options
    )
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


TOKENIZERS = {
    "no merges": lambda _: tiny_tokenizer(),
    "gpt-2": lambda _: byte_level(use_regex=True),
    "smollm": lambda _: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "llama-3": lambda _: byte_level(split_by(LLAMA_3), ignore_merges=True),
    "llama-3, all merges": lambda _: byte_level(split_by(LLAMA_3)),
    "tekken": lambda _: byte_level(split_by(TEKKEN), ignore_merges=True),
    "qwen": qwen,
    "sentencepiece": sentence_piece,
}


@needs_llama_cpp
@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_finds_the_same_tokens(name, tmp_path):
    tokenizer = TOKENIZERS[name](tmp_path)
    tokenizer.add_tokens(["<tool>"])
    path = export(tmp_path, tiny_model(vocab_size=352, num_hidden_layers=1), tokenizer)
    # After an added token, llama.cpp puts a space that transformers' SentencePiece does not.
    text = TEXT + ("<tool></s>" if name == "sentencepiece" else "<tool>a</s>\nThe end")
    tokens = run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable", text=text)
    assert json.loads(tokens) == tokenizer(text).input_ids


@needs_llama_cpp
@pytest.mark.parametrize(("family", "kind"), [*((name, "f16") for name in FAMILIES), ("mistral", "q8_0")])
def test_llama_cpp_finds_the_same_logits(family, kind, tmp_path):
    model, tokenizer = lively(FAMILIES[family][0], **FAMILIES[family][1]), tiny_tokenizer()
    path, prompt = export(tmp_path, model, tokenizer, kind), TEXT[:48]
    run("llama-debug", "-m", path, "-t", "1", "-p", prompt, "--save-logits", "--logits-output-dir", tmp_path)
    logits = torch.frombuffer(bytearray((tmp_path / "llamacpp-model.bin").read_bytes()), dtype=torch.float32)
    expected = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
    assert (logits - expected).norm() < {"f16": 0.005, "q8_0": 0.06}[kind] * expected.norm()


@needs_llama_cpp
def test_llama_cpp_gives_the_same_answer_and_stops_at_any_stop_token(tmp_path):
    model, tokenizer = lively(), tiny_tokenizer()
    letters = torch.tensor(
        [tokenizer.decode([index]).isascii() and tokenizer.decode([index]).isalpha() for index in range(260)]
    )
    model.lm_head.weight[~letters] = 0
    prompt = tokenizer("Tin", return_tensors="pt").input_ids
    answer = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :].tolist()
    end = max(answer.index(token) for token in answer)
    assert end > 3
    path = export(tmp_path, model, tokenizer, stop_ids=[3, answer[end]])
    assert run("llama-simple", "-m", path, "-n", "20", "Tin").decode().strip() == "<s>Tin" + tokenizer.decode(
        answer[:end]
    )


@needs_llama_cpp
def test_llama_cpp_runs_what_the_commands_train_from_scratch_and_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(20 * TEXT, encoding="utf-8")
    (tmp_path / "tiny.json").write_text('{"num_hidden_layers": 1}')
    options = "--model tiny.json --data text.txt --method lora --quantize nf4 --steps 2 --lr 1e-2 --seq-len 32"
    assert main(["finetune", "--from-scratch", *options.split(), "--out", "run", "--dtype", "fp32"]) == 0
    assert main(["export", "run", "--out", "model.gguf"]) == 0
    run("llama-debug", "-m", "model.gguf", "-t", "1", "-p", TEXT, "--save-logits", "--logits-output-dir", tmp_path)
    logits = torch.frombuffer(bytearray((tmp_path / "llamacpp-model.bin").read_bytes()), dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained("run/final")(TEXT, return_tensors="pt").input_ids
    expected = tinsmith.from_pretrained("run", device="cpu")(tokens).logits[0, -1]
    assert (logits - expected).norm() < 0.005 * expected.norm()


def test_an_added_token_that_has_no_embedding_is_left_out(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    fields = gguf.GGUFReader(export(tmp_path, tiny_model(), tokenizer)).fields
    assert len(fields["tokenizer.ggml.tokens"].contents()) == len(tokenizer) - 1
    assert "tokenizer.ggml.padding_token_id" not in fields


def test_the_file_holds_the_template_the_stop_tokens_and_the_weights(tmp_path):
    model = lively("mistral", intermediate_size=100, sliding_window=96, dtype=torch.bfloat16)
    reader = gguf.GGUFReader(export(tmp_path, model, tiny_tokenizer(), "q8_0", stop_ids=[3, 1]))
    wanted = {
        "tokenizer.chat_template": CHAT_TEMPLATE,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.eot_token_id": 3,
        "llama.context_length": 96,
    }
    assert {key: reader.fields[key].contents() for key in wanted} == wanted
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert len(tensors) == len(model.state_dict())
    for name, encoding, expected in (
        ("output.weight", "Q8_0", model.lm_head.weight),
        ("blk.1.ffn_down.weight", "F16", model.model.layers[1].mlp.down_proj.weight),
        ("output_norm.weight", "F32", model.model.norm.weight),
    ):
        assert tensors[name].tensor_type.name == encoding
        values = torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type))
        torch.testing.assert_close(values, expected.float(), rtol=0, atol=0.004 if encoding == "Q8_0" else 1e-7)


def test_a_template_without_bos_gets_none_and_a_fourth_stop_token_is_named(tmp_path):
    tokenizer = tiny_tokenizer(chat_template=CHAT_TEMPLATE.removeprefix("{{ bos_token }}"))
    with pytest.warns(UserWarning, match=r"stop strings: \['<s>'\]"):
        path = export(tmp_path, tiny_model(), tokenizer, stop_ids=[3, 2, 0])
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.add_bos_token"].contents() is False


def test_no_tensor_is_kept(tmp_path):
    model, alive = tiny_model(), []

    def watched(tensor):
        assert not any(reference() is not None for reference in alive)
        alive.append(weakref.ref(tensor))
        return tensor

    tensors = ((name, watched(tensor.clone())) for name, tensor in model.state_dict().items())
    write_gguf(tmp_path / "model.gguf", model.config, tiny_tokenizer(), [], tensors)
    assert len(alive) == len(model.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("model.norm.weight"), "lacks 1"),
        (lambda state: state.update({"score.weight": torch.ones(2, 64)}), "no place for score"),
        (lambda state: state["model.norm.weight"].fill_(torch.nan), "NaN"),
        (lambda state: state["lm_head.weight"].fill_(1e5), "too large"),
        (lambda state: state.update({"lm_head.weight": state["lm_head.weight"] * 2}), "they differ"),
    ],
)
def test_wrong_tensors_are_refused(change, message, tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    change(state := model.state_dict())
    with pytest.raises(UsageError, match=message):
        write_gguf(tmp_path / "model.gguf", model.config, tiny_tokenizer(), [], state.items())


def test_what_llama_cpp_would_run_differently_is_refused(monkeypatch):
    lower_case = tiny_tokenizer()
    lower_case.backend_tokenizer.normalizer = normalizers.Lowercase()
    for message, config, tokenizer in (
        ("its type is gpt2", transformers.GPT2Config(), None),
        ("activation is gelu", transformers.LlamaConfig(hidden_act="gelu"), None),
        ("rotary", transformers.LlamaConfig(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), None),
        ("rotary", transformers.Qwen2Config(rope_parameters={"rope_type": "yarn", "beta_fast": 8.0, **SCALED}), None),
        ("biases", transformers.Qwen3Config(attention_bias=True), None),
        ("260 tokens", transformers.LlamaConfig(vocab_size=200), tiny_tokenizer()),
        ("Lowercase", transformers.LlamaConfig(), lower_case),
        ("split text", transformers.LlamaConfig(), byte_level(split_by(r"\w+"))),
    ):
        with pytest.raises(UsageError, match=f"{message}.*--format hf"):
            check_gguf(config, tokenizer)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UsageError, match=r"tinsmith\[gguf\]"):
        check_gguf(transformers.LlamaConfig())
