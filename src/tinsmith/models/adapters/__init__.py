"""peft's adapters, on any module: adding, saving, loading and merging them."""
