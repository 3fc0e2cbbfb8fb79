"""A command agent that knows nothing of the gateway. Its argument has the request's settings."""

import json
import os
import sys
from urllib.request import Request, urlopen

if __name__ == "__main__":
    messages = [{"role": "user", "content": json.load(sys.stdin)["handoff"]["brief"]}]
    body = json.dumps(json.loads(sys.argv[1]) | {"messages": messages}).encode()
    headers = {
        "Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}",
        "Content-Type": "application/json",
    }
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    with urlopen(Request(url, body, headers)) as response:
        reply = json.load(response)["choices"][0]["message"]["content"]
    print(json.dumps({"kind": "done", "output": reply}))
