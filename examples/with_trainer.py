"""A full fine-tune with transformers' Trainer.

python examples/with_trainer.py book.txt
python examples/with_trainer.py book.txt --resume runs/example/checkpoint-50
"""

from common import load_model, load_rows, read_options
from transformers import Trainer, TrainingArguments

import tinsmith

options = read_options(__doc__, resumable=True)
model = load_model(options)
arguments = TrainingArguments(
    options.out,
    max_steps=options.steps,
    learning_rate=options.lr,
    per_device_train_batch_size=options.batch_size,
    save_steps=options.save_every,
    logging_steps=1,
    use_cpu=options.cpu,
)

# Trainer schedules the rate of an optimizer that it is given, but never sets it. Its own options must be passed on.
optimizer = tinsmith.optim.AdamW8bit(
    model.parameters(),
    lr=arguments.learning_rate,
    weight_decay=arguments.weight_decay,
    offload_dir=options.offload_dir,
)
rows = [{"input_ids": row, "labels": row} for row in load_rows(options)]
trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
trainer.train(resume_from_checkpoint=options.resume)
trainer.save_model(options.out / "final")
