"""Language models of transformers and peft. Only safetensors are read, and no remote code is run.

`opening` reads a model's configuration and tokenizer, `loading` its weights, and `saving` writes it after training.
"""
