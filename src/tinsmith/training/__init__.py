"""One loop for every method and kind of model.

`run` drives `loop` over a `task`, which `tinsmith.language` and `tinsmith.diffusion` each make. Around them,
`storage` saves the tensors and `progress` and `outcome` say how the run goes.
"""
