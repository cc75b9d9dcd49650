"""`paddle-lr schema`."""

from __future__ import annotations

import json
from argparse import Namespace

from ..builders.json_schema import json_schema


def run(args: Namespace) -> int:
    print(json.dumps(json_schema()))
    return 0
