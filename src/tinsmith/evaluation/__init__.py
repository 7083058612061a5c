"""Scoring a model: perplexity on a file, and lm-eval's tasks."""
