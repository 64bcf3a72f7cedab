"""Answers several questions in one batch. Usage: python batch.py MODEL"""

import sys

from sluice import LLM, SamplingParams

QUESTIONS = ["What is a sluice?", "Name three rivers.", "Why does ice float?"]

with LLM(sys.argv[1], quantize="w8a8") as llm:
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(conversations, SamplingParams(temperature=0.7, seed=1, max_tokens=80))

for question, result in zip(QUESTIONS, results, strict=True):
    print(f"{question}\n{result.outputs[0].text}\n")
