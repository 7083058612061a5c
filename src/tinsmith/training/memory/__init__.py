"""Whether a run fits in memory, the choices that make it fit, and the options that would."""
