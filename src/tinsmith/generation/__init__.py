"""Writing text with a language model."""
