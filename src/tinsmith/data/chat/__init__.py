"""From a conversation to the text of its rows, in any model's chat template, with no branch for a named model."""
