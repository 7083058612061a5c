"""The memory that a run needs, from a dry run on the meta device, and the options that would make it fit."""
