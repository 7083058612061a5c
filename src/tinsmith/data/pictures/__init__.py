"""Picture files, for conversations and for diffusion alike."""
