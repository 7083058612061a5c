"""What a run saves as it trains: checkpoints and best/, and the disk space for them."""
