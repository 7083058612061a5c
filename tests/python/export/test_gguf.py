"""GGUF files, as the gguf package reads them and as llama.cpp runs them."""

import json
import sys
import weakref

import gguf
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import tinsmith
from tinsmith.cli import main
from tinsmith.errors import UsageError
from tinsmith.export.gguf import check_gguf, write_gguf

from support import published
from support.consumers import llama_cpp_logits, needs_llama_cpp, relative_error, run
from support.published import SCALED, change_json, load_published, publish, read_json, tiny_models, traits
from support.tiny_model import CHAT_TEMPLATE, SPECIAL_TOKENS, save_tiny_model, tiny_model, tiny_tokenizer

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
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PROMPT = TEXT[:48]


def lively(model_type="llama", **changes):
    return published.lively(tiny_model(model_type, **changes)).requires_grad_(False)


def written(folder, model, tokenizer, kind="f16", stop_ids=()):
    write_gguf(folder / "model.gguf", model.config, tokenizer, stop_ids, reversed(model.state_dict().items()), kind)
    return folder / "model.gguf"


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


def qwen(kind):
    model = json.loads(byte_level().backend_tokenizer.to_str())["model"]
    return kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), eos_token="</s>")


def sentence_piece(folder):
    options = {"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "normalization_rule_name": "identity"}
    prefix = str(folder / "tokenizer")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT[:-20]]), model_prefix=prefix, minloglevel=2, **options
    )
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


def gemma(folder):
    model = json.loads(sentence_piece(folder).backend_tokenizer.to_str())["model"]
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "mask_token": "<unk>"}
    merges = list(map(tuple, model["merges"]))
    return transformers.GemmaTokenizer(vocab=model["vocab"], merges=merges, add_bos_token=True, **roles)


TOKENIZERS = {
    "no merges": lambda _: tiny_tokenizer(),
    "gpt-2": lambda _: byte_level(use_regex=True),
    "smollm": lambda _: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "llama-3": lambda _: byte_level(split_by(LLAMA_3), ignore_merges=True),
    "llama-3, all merges": lambda _: byte_level(split_by(LLAMA_3)),
    "llama-3, inverted": lambda _: byte_level(pre_tokenizers.Split(Regex(LLAMA_3), "removed", invert=True)),
    "tekken": lambda _: byte_level(split_by(TEKKEN), ignore_merges=True),
    "o200k": lambda _: byte_level(split_by(O200K), ignore_merges=True),
    "qwen": lambda _: qwen(transformers.Qwen2Tokenizer),
    "qwen3.5": lambda _: qwen(transformers.Qwen3_5Tokenizer),
    "gemma 3": gemma,
    "gemma 4": gemma,
    "sentencepiece": sentence_piece,
}


@needs_llama_cpp
@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_finds_the_same_tokens(name, tmp_path):
    tokenizer = TOKENIZERS[name](tmp_path)
    tokenizer.add_tokens(["<tool>"])
    model_type, changes = traits("gemma4_moe" if name == "gemma 4" else "llama")
    path = written(tmp_path, tiny_model(model_type, vocab_size=352, **changes), tokenizer)
    # After an added token, llama.cpp puts a space that transformers' SentencePiece does not.
    text = TEXT + ("<tool></s>" if name == "sentencepiece" else "<tool>a</s>\nThe end\u094d")
    tokens = run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable", text=text)
    assert json.loads(tokens) == tokenizer(text).input_ids


@needs_llama_cpp
@pytest.mark.parametrize("family", tiny_models("gguf"))
def test_llama_cpp_finds_the_same_logits(family, export):
    export(publish(family, "base"), "--out", "model.gguf")
    expected = load_published("base")(**tiny_tokenizer()(PROMPT, return_tensors="pt")).logits[0, -1].detach()
    assert relative_error(llama_cpp_logits("model.gguf", PROMPT), expected) < 0.01


@needs_llama_cpp
def test_llama_cpp_rounds_the_ends_of_yarn_s_ramp_and_the_export_says_so(export):
    """The published gpt-oss does not round them. That is all of the difference between it and its file."""
    rope = read_json(publish("gpt_oss", "rounded") / "config.json")["rope_parameters"]
    change_json(publish("gpt_oss", "base") / "config.json", rope_parameters=rope | {"truncate": False})
    assert "warning" not in export("rounded", "--out", "rounded.gguf")
    assert "warning: llama.cpp ignores YaRN's truncate=False" in export("base", "--out", "model.gguf")
    found, tokens = llama_cpp_logits("model.gguf", PROMPT), tiny_tokenizer()(PROMPT, return_tensors="pt")
    errors = [
        relative_error(found, load_published(each)(**tokens).logits[0, -1].detach()) for each in ("rounded", "base")
    ]
    assert errors[0] < 0.01 < errors[1]


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "encoding", "bound"),
    [
        ("f32", "F32", 0.002),
        ("bf16", "BF16", 0.01),
        ("q8_0", "Q8_0", 0.03),
        ("q6_k", "Q6_K", 0.07),
        ("Q4_K_M", "Q4_K", 0.25),
    ],
)
def test_each_kind_of_weights(kind, encoding, bound, export, tmp_path):
    """The bounds are about twice the rounding error of one such weight, which two layers do not much enlarge."""
    save_tiny_model("base", hidden_size=256, intermediate_size=256, head_dim=64)
    export("base", "--out", "model.gguf", "--dtype", kind)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "model.gguf"]
    encodings = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("model.gguf").tensors}
    assert encodings["blk.0.ffn_up.weight"] == encoding
    expected = load_published("base")(**tiny_tokenizer()(PROMPT, return_tensors="pt")).logits[0, -1].detach()
    assert relative_error(llama_cpp_logits("model.gguf", PROMPT), expected) < bound


def test_a_missing_quantizer_is_named_with_the_way_to_install_it(export, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "brew install llama.cpp" in export(save_tiny_model("base"), "--out", "a.gguf", "--dtype", "q4_k_m", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_finetune_says_before_its_first_step_if_there_will_be_no_gguf(finetune):
    errors = finetune("--model", publish("gpt2", "gpt2"))
    assert (
        0
        <= errors.find("cannot be exported as GGUF, for llama.cpp or Ollama: its type is gpt2")
        < errors.find("step 1/")
    )
    assert "GGUF" not in finetune("--model", publish("qwen3_moe", "qwen"), "--out", "other")


def test_tokens_that_strip_spaces_are_named(export):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken("<tool>", lstrip=True)])
    errors = export(save_tiny_model("base", tokenizer=tokenizer, vocab_size=264), "--out", "model.gguf")
    assert "warning: the tokenizer drops the spaces beside <tool>" in errors


@needs_llama_cpp
@pytest.mark.parametrize("strips", [True, False])
def test_spaces_are_stripped_if_the_tokenizer_is_phi_3_s_whatever_the_file_s_name(strips, export, tmp_path):
    tokenizer, out = sentence_piece(tmp_path), "mine.gguf" if strips else "phi3.gguf"
    tokenizer.add_tokens([AddedToken(word, rstrip=strips, normalized=False) for word in ("</s>", "<|user|>")])
    tokenizer.add_tokens([AddedToken("<|endoftext|>", normalized=False)])
    assert "warning" not in export(save_tiny_model("base", tokenizer=tokenizer, vocab_size=352), "--out", out)
    tokens = run("llama-tokenize", "-m", out, "--stdin", "--ids", "--no-escape", "--log-disable", text="<|user|>\nThe")
    assert ("\n" not in tokenizer.decode(json.loads(tokens))) == strips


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
    path = written(tmp_path, model, tokenizer, stop_ids=[3, answer[end]])
    assert run("llama-simple", "-m", path, "-n", "20", "Tin").decode().strip() == "<s>Tin" + tokenizer.decode(
        answer[:end]
    )


@needs_llama_cpp
def test_llama_cpp_runs_what_the_commands_train_from_scratch_and_export(tmp_path):
    (tmp_path / "text.txt").write_text(20 * TEXT, encoding="utf-8")
    (tmp_path / "tiny.json").write_text('{"num_hidden_layers": 1}')
    options = "--model tiny.json --data text.txt --method lora --quantize nf4 --steps 2 --lr 1e-2 --seq-len 32"
    assert main(["finetune", "--from-scratch", *options.split(), "--out", "run", "--dtype", "fp32"]) == 0
    assert main(["export", "run", "--out", "model.gguf"]) == 0
    logits = llama_cpp_logits("model.gguf", TEXT)
    tokens = transformers.AutoTokenizer.from_pretrained("run/final")(TEXT, return_tensors="pt").input_ids
    expected = tinsmith.from_pretrained("run", device="cpu")(tokens).logits[0, -1]
    assert (logits - expected).norm() < 0.005 * expected.norm()


def test_an_added_token_that_has_no_embedding_is_left_out(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    fields = gguf.GGUFReader(written(tmp_path, tiny_model(), tokenizer)).fields
    assert len(fields["tokenizer.ggml.tokens"].contents()) == len(tokenizer) - 1
    assert "tokenizer.ggml.padding_token_id" not in fields


def test_the_file_holds_the_template_the_stop_tokens_and_the_weights(tmp_path):
    model = lively("mistral", intermediate_size=100, sliding_window=96, dtype=torch.bfloat16)
    reader = gguf.GGUFReader(written(tmp_path, model, tiny_tokenizer(), "q8_0", stop_ids=[3, 1]))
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
    (warning,) = check_gguf(transformers.LlamaConfig(), tokenizer, [3, 2, 0])
    assert "stop strings: ['<s>']" in warning
    path = written(tmp_path, tiny_model(), tokenizer, stop_ids=[3, 2, 0])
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
        ("norm_topk_prob", transformers.Qwen3MoeConfig(norm_topk_prob=False), None),
        ("no experts", transformers.Qwen2MoeConfig(mlp_only_layers=[0]), None),
        ("evenly spaced", transformers.GptOssConfig(layer_types=["full_attention", "sliding_attention"] * 18), None),
        ("differ in width", transformers.Qwen3_5Config(text_config={"linear_key_head_dim": 64}), None),
        ("260 tokens", transformers.LlamaConfig(vocab_size=200), tiny_tokenizer()),
        ("Lowercase", transformers.LlamaConfig(), lower_case),
        ("split text", transformers.LlamaConfig(), byte_level(split_by(r"\w+"))),
    ):
        with pytest.raises(UsageError, match=f"{message}.*--format hf"):
            check_gguf(config, tokenizer)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UsageError, match=r"tinsmith\[gguf\]"):
        check_gguf(transformers.LlamaConfig())
