"""Images in prompts: where their files come from, how they are decoded, and their tokens."""
