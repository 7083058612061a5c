"""Language models of transformers and peft: loading, patching, adapting and saving them."""
