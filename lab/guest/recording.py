"""Recording a scenario, and holding its replay to what the live run decided."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from guest.check import expect, expect_equal
from guest.machine import Guest


@contextmanager
def recorded(guest: Guest, name: str) -> Iterator[None]:
    """Starts the daemon with no engine, so that the recording has all of its decisions.

    The host gets the file as target/lab/NAME.rec.
    """
    guest.daemon.start({"version": 1})
    file = Path(f"/tmp/{name}.rec")
    file.unlink(missing_ok=True)
    command = ["numasteerctl", "record", "--duration=1h", f"--output={file}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as record:
        try:
            assert record.stderr is not None
            expect("recording" in record.stderr.readline(), "the recording did not begin")
            yield
            history = guest.daemon.json("history")["decisions"]
            # The last of these may not have been fetched yet.
            for _ in range(3):
                guest.daemon.ctl("resume")
                guest.daemon.ctl("top", "--json", "--count=2", "--interval=300ms")
        finally:
            record.send_signal(signal.SIGINT)
    replayed = guest.daemon.json("replay", file)
    expect_equal(replayed["decisions"], replayed["recorded_decisions"], "the replay")
    said = [(one["action"], one["reason"]) for one in replayed["decisions"]]
    for one in history:
        expect((one["action"], one["reason"]) in said, f"the replay lacks {one['action']!r}")
    print(f"replayed {len(said)} decisions from {file.stat().st_size} bytes")
    guest.keep(file)
