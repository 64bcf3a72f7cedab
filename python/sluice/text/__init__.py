"""Between text and token ids: prompts, replies and grammars. `model.TextModel` is the way in."""
