"""From text to tokens. Training and generation share this, so a prompt means the same to both."""
