"""The recipes, parsed by the engines' own argument parsers. `make test-recipes` runs it."""

import json
import os
import subprocess

import pytest

from tests.config.recipes import RECIPES, commands_in_manifests, launched
from tests.real_engines import install
from tests.real_engines.launches import LOCAL_AND_QUIET

VLLM = """
from vllm.config import SpeculativeConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
import dataclasses

parser = make_arg_parser(FlexibleArgumentParser(allow_abbrev=False))

def parse(words):
    found = parser.parse_args(words[2:])
    validate_parsed_serve_args(found)
    transfer = found.kv_transfer_config
    inner = [each["kv_connector"] for each in transfer.kv_connector_extra_config.get("connectors", [])]
    assert {transfer.kv_connector, *inner} <= KVConnectorFactory._registry.keys()
    known = {each.name for each in dataclasses.fields(SpeculativeConfig)}
    assert set(found.speculative_config or ()) <= known
"""
SGLANG = """
import argparse
from sglang.srt.server_args import ServerArgs

parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)

def parse(words):
    parser.parse_args(words[3:])
"""
EACH = """
import json, sys

def passes(words):
    try:
        parse(words)
    except (SystemExit, Exception) as error:
        print(words, repr(error), file=sys.stderr)
        return False
    return True

print(json.dumps([passes(words) for words in json.load(sys.stdin)]))
"""


@pytest.mark.parametrize(("engine", "script"), [("vllm", VLLM), ("sglang", SGLANG)], ids=["vllm", "sglang"])
def test_the_engine_accepts_its_recipes_and_not_a_misspelt_one(engine, script):
    recipes = [recipe for recipe in RECIPES if recipe.name.startswith(engine)]
    commands = [launched(recipe, role) for recipe in recipes for role in ("prefill", "decode")]
    commands += commands_in_manifests(engine)
    result = subprocess.run(
        [getattr(install, engine)() / "bin/python", "-c", script + EACH],
        input=json.dumps([*commands, [*commands[0], "--kv-cache-dtype", "fp7"]]),
        env=os.environ | LOCAL_AND_QUIET | {"SGLANG_USE_CPU_ENGINE": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert json.loads(result.stdout.splitlines()[-1]) == [True] * len(commands) + [False]
