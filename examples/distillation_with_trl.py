"""On-policy distillation with trl. Student and teacher are patched, have NF4 weights, and share a tokenizer.

python examples/distillation_with_trl.py questions.txt --teacher HuggingFaceTB/SmolLM2-360M-Instruct
"""

import trl
from trl_common import load_quantized, load_tokenizer, read_options, read_prompts, shared_arguments

import tinsmith

options = read_options(__doc__, with_teacher=True)
model = load_quantized(options.model, options, with_adapter=True)
optimizer = tinsmith.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad], lr=options.lr)
trainer = trl.DistillationTrainer(
    model,
    load_quantized(options.teacher, options, with_adapter=False),
    trl.DistillationConfig(**shared_arguments(options)),
    train_dataset=read_prompts(options),
    processing_class=load_tokenizer(options),
    optimizers=(optimizer, None),
)
trainer.train()
trainer.save_model(options.out / "final")
