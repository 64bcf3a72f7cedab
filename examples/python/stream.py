"""Prints an answer as it is written. Usage: python stream.py MODEL"""

import sys

from sluice import LLM, SamplingParams

with LLM(sys.argv[1]) as llm:
    messages = [{"role": "user", "content": "Write a haiku about a canal."}]
    for piece in llm.stream_chat(messages, SamplingParams(max_tokens=80)):
        print(piece.text, end="", flush=True)
    print()
