"""What the host asks of a guest, and how the guest answers on its second serial line."""

import json
from pathlib import Path
from typing import Any

PAYLOAD_DIR = Path("/opt/lab")
JOB_FILE = "job.json"
PACKAGE_FILE = "numasteer.deb"
RELEASED_PACKAGE_FILE = "released.deb"
RPM_FILE = "numasteer.rpm"
SCRIPT_FILE = "script"
EVENT_PREFIX = "@lab "

Json = dict[str, Any]


def emit(event: str, **fields: object) -> None:
    print(EVENT_PREFIX + json.dumps({"event": event, **fields}), flush=True)
