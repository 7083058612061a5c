"""Greedy tokens a second, beside transformers' `generate`, on SmolLM2-135M's architecture with random weights.

    python benchmarks/generation.py --device cuda --dtype float32

The two take turns on the same model and prompts, and the best of each is shown. Tinsmith's time includes its text.
"""

import argparse
import time

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import tinsmith
from tinsmith.devices import device_name
from tinsmith.generation.generator import Generator, Request
from tinsmith.generation.options import Sampling
from tinsmith.generation.sampling import choose

CONFIG = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
    eos_token_id=None,
    initializer_range=0.05,  # with the usual 0.02, a random model only repeats its last token
)


def race(contenders, rounds):
    """For each, its result and its least time. The first round also warms it up."""
    outcomes = [(None, float("inf"))] * len(contenders)
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            started = time.perf_counter()
            result = contender()
            outcomes[index] = (result, min(outcomes[index][1], time.perf_counter() - started))
    return outcomes


def compare(model, tokenizer, rows, longest, arguments):
    prompts = [torch.randint(CONFIG.vocab_size, (longest - row * longest // (2 * rows),)) for row in range(rows)]
    padded = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(model.device)
    requests = [Request(prompt.tolist(), arguments.tokens) for prompt in prompts]

    def theirs():
        options = {"do_sample": False, "max_new_tokens": arguments.tokens, "pad_token_id": 0}
        return model.generate(padded.clamp(min=0), attention_mask=(padded >= 0).long(), **options)[:, longest:].tolist()

    @torch.inference_mode()
    def ours():
        return [answer.tokens for answer in Generator(model, tokenizer).answers(requests, rows)]

    (expected, plain), (found, own) = race([theirs, ours], arguments.rounds)
    count = rows * arguments.tokens
    print(
        f"{rows} x {longest} prompt tokens: transformers {count / plain:,.1f}/s, tinsmith {count / own:,.1f}/s, "
        f"{sum(map(list.__eq__, found, expected))} of {rows} rows equal",
        flush=True,
    )


def time_draws():
    logits = 3 * torch.randn(1, 152_000)
    for sampling in (Sampling(1.0), Sampling(1.0, top_k=50), Sampling(1.0, top_p=0.9)):
        ((_, seconds),) = race([lambda sampling=sampling: choose(logits, [0], sampling)], 30)
        print(f"a draw from 152,000 logits, top-k {sampling.top_k}, top-p {sampling.top_p}: {seconds * 1e3:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with (device := tinsmith.device(arguments.device)):
        model = LlamaForCausalLM(CONFIG).to(getattr(torch, arguments.dtype)).eval()
    words = models.WordLevel({f"w{index}": index for index in range(CONFIG.vocab_size)}, "w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    print(f"{device_name(device)}, {arguments.dtype}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for rows, longest in ((1, 32), (8, 64), (1, 1024)):
        compare(model, tokenizer, rows, longest, arguments)
    time_draws()


if __name__ == "__main__":
    main()
