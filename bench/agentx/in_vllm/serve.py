"""Runs `vllm serve` once for each [arguments, environment, log file] in the JSON list that it is given.

Most of a server's start and of its memory goes on importing vLLM, in each of its two processes. So vLLM is
imported once here, and every process is a fork of this one.
"""

import gc
import json
import os
import sys

import timed  # noqa: F401
import vllm.entrypoints.cli.serve
import vllm.utils.system_utils
from vllm.utils.argparse_utils import FlexibleArgumentParser


def prefer_fork():
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


vllm.utils.system_utils._maybe_force_spawn = prefer_fork
command = vllm.entrypoints.cli.serve.ServeSubcommand()
parser = FlexibleArgumentParser()
command.subparser_init(parser.add_subparsers(dest="subparser"))
gc.freeze()  # Or each fork's collector would write to, and so copy, the pages that they share.

for arguments, environment, log in json.loads(sys.argv[1]):
    if os.fork() == 0:
        os.environ.update(environment)
        with open(log, "w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        parsed = parser.parse_args(["serve", *arguments])
        command.validate(parsed)
        sys.exit(command.cmd(parsed))
os.wait()
sys.exit("A server exited.")
