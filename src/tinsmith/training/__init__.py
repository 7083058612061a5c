"""Fine-tuning: one loop for every method and kind of model.

`run` drives `loop` over a `task`, of which `language` and `diffusion` each make one. Around them, `memory` decides
whether a run fits, `storage` keeps its folder and checkpoints, and `reports` says how it goes.
"""
