"""A script that sends one notice with Apprise. It reads the URL and the notice as JSON.

It has a process of its own, so that a send can always be ended, and no log can show the URL.
"""

import json
import signal
import sys

SENT, NOT_SENT, BAD_URL = 0, 1, 3
SECONDS = 30


def main() -> int:
    from apprise import Apprise

    signal.alarm(2 * SECONDS)  # in case the driver is killed, and so cannot end this process
    url, notice = json.load(sys.stdin)
    if not (services := Apprise()).add(url):
        return BAD_URL
    if notice is None:
        return SENT
    return SENT if services.notify(**notice, body_format="text") else NOT_SENT


if __name__ == "__main__":
    sys.exit(main())
