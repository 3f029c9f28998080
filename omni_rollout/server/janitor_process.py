"""The program that outlives a killed server, and removes what it has left. It imports only the standard library.

Each line on its input is the whole of its orders, as JSON. When the input ends, the server has gone.
"""

import contextlib
import json
import os
import select
import shutil
import signal
from pathlib import Path
from typing import Any


def remove(path: str) -> None:
    if Path(path).is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def kill(pid: int, started: str | None) -> None:
    """Unless the number has since gone to another process."""
    if started is not None and start_time(pid) == started:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def start_time(pid: int) -> str | None:
    """None for a process that has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    except (FileNotFoundError, ProcessLookupError):
        return None


def last_orders() -> dict[str, Any]:
    orders: dict[str, Any] = {}
    unread = b""
    while True:
        if not select.select([0], [], [], orders.get("max_silence"))[0]:
            kill(*orders["server"])
            return orders
        if not (chunk := os.read(0, 2**16)):
            return orders
        *lines, unread = (unread + chunk).split(b"\n")
        if lines:
            orders = json.loads(lines[-1])


def main() -> None:
    # Ray kills an actor's children with it, so this must be nobody's child.
    if os.fork():
        return
    orders = last_orders()
    for pid, started in orders.get("processes", ()):
        kill(pid, started)
    for path in orders.get("paths", ()):
        remove(path)


if __name__ == "__main__":
    main()
