"""Runs inside Dynamo's environment. Arguments: a trace, a JSON object of options, and the file to write."""

import json
import sys
from pathlib import Path

from dynamo._core import run_mocker_trace_replay

if __name__ == "__main__":
    trace, options, results = sys.argv[1:]
    replay = run_mocker_trace_replay([trace], capture_per_request=True, **json.loads(options))
    kept = [
        (each["input_length"], each["reused_input_tokens"], each["arrival_time_ms"], each["ttft_ms"])
        for each in replay.per_request
    ]
    Path(results).write_text(json.dumps(kept))
