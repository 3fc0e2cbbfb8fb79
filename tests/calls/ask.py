"""A program that asks a model, with the key and the address that its environment gives.

It takes the prompt and, optionally, how often to ask. It prints each reply.
"""

import json
import os
import sys
from urllib.request import Request, urlopen


def ask(prompt, timeout=None):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": prompt}]}
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=timeout) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


if __name__ == "__main__":
    for _ in range(int(sys.argv[2]) if sys.argv[2:] else 1):
        print(ask(sys.argv[1]))
