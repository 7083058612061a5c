"""From a file to batches of tokens. Reading a source imports neither torch nor transformers."""
