"""Text-to-image pipelines of diffusers. Only `families` knows one kind of pipeline from another."""
