"""How a run is going: its log, its progress and its plot."""
