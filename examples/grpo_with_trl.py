"""GRPO with trl, on a patched model with NF4 weights. The reward is for answers with few different tokens.

python examples/grpo_with_trl.py questions.txt
"""

import trl
from trl_common import load_quantized, load_tokenizer, read_options, read_prompts, shared_arguments

import tinsmith


def plainness(completion_ids, **_):
    return [-len(set(each)) / options.length for each in completion_ids]


options = read_options(__doc__)
model = load_quantized(options.model, options, with_adapter=True)
arguments = trl.GRPOConfig(**shared_arguments(options), num_generations=options.batch_size)
optimizer = tinsmith.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad], lr=options.lr)
trainer = trl.GRPOTrainer(
    model,
    plainness,
    arguments,
    train_dataset=read_prompts(options),
    processing_class=load_tokenizer(options),
    optimizers=(optimizer, None),
)
trainer.train()
trainer.save_model(options.out / "final")
