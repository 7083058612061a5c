"""From a conversation to the text of its rows, in any model's chat template, with no branch for a named model.

What a template does is found by probing it: by rendering made-up conversations, whose texts can be found again.
encoder.py is the way in, and renderer.py does the work.
"""
