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

# Trainer makes the groups, with its weight decay, but passes none of its other settings to a class that it is given.
settings = {
    "lr": arguments.learning_rate,
    "betas": (arguments.adam_beta1, arguments.adam_beta2),
    "eps": arguments.adam_epsilon,
    "offload_dir": options.offload_dir,
}
rows = [{"input_ids": row, "labels": row} for row in load_rows(options)]
trainer = Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=(tinsmith.optim.AdamW8bit, settings))
trainer.train(resume_from_checkpoint=options.resume)
trainer.save_model(options.out / "final")
