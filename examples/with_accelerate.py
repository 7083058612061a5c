"""A full fine-tune with accelerate, on one device or several.

python examples/with_accelerate.py book.txt
python examples/with_accelerate.py book.txt --resume runs/example/checkpoint-50
"""

import torch
from accelerate import Accelerator
from common import batch_at, load_model, load_rows, read_options

import tinsmith

options = read_options(__doc__, resumable=True)
accelerator = Accelerator(cpu=options.cpu, step_scheduler_with_optimizer=False)
model, rows = load_model(options), load_rows(options)

# Clipping inside the step saves a pass over the gradients.
optimizer = tinsmith.optim.AdamW8bit(
    model.parameters(), lr=options.lr, max_grad_norm=1.0, offload_dir=options.offload_dir
)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
if options.resume:
    accelerator.load_state(options.resume, map_location="cpu")  # else the saved state may visit the device whole

for step in range(schedule.scheduler.last_epoch + 1, options.steps + 1):
    everyones = batch_at(step, rows, options.batch_size * accelerator.num_processes)
    tokens = everyones.chunk(accelerator.num_processes)[accelerator.process_index].to(accelerator.device)
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    accelerator.print(f"step {step}: loss {loss.item():.4f}")
    if step % options.save_every == 0:
        accelerator.save_state(options.out / f"checkpoint-{step}")

if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(options.out / "final")
