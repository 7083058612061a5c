"""A full fine-tune in a plain loop, with no more in memory than the weights and the optimizer's state.

python examples/plain_loop.py book.txt
python examples/plain_loop.py book.txt --offload-dir state    # and then not even the state
"""

import torch
from common import batch_at, load_model, load_rows, read_options

import tinsmith

options = read_options(__doc__)
device = tinsmith.device("cpu" if options.cpu else None)
model, rows = load_model(options).to(device), load_rows(options)

optimizer = tinsmith.optim.AdamW(model.parameters(), lr=options.lr, state_bits=4, offload_dir=options.offload_dir)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
tinsmith.optim.step_in_backward(optimizer)

for step in range(1, options.steps + 1):
    tokens = batch_at(step, rows, options.batch_size).to(device)
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()  # updates each weight as its gradient arrives, and frees that gradient
    schedule.step()
    print(f"step {step}: loss {loss.item():.4f}")

model.save_pretrained(options.out / "final")
