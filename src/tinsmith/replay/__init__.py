"""Private: records a pass once for each shape, and replays it from C++. docs/replay.md has the method."""
