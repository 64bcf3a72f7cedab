"""Between text and token ids: prompts, replies and grammars. `TextProcessor` is the way in."""
