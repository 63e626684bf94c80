"""The command lines that the recipes and the manifests give the engines."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

CONFIG = Path(__file__).parents[2] / "config"
RECIPES = sorted(CONFIG.glob("recipes/*.sh"))


def launched(recipe, role):
    """Runs the script, with engines that only print their arguments."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("vllm", "python3"):
            Path(folder, name).write_text(f"#!/bin/sh\nprintf '%s\\0' {name} \"$@\"\n")
            Path(folder, name).chmod(0o755)
        environment = {"PATH": f"{folder}:{os.defpath}", "HOST_IP": "10.0.0.5", "STORE_IP": "10.0.0.2"}
        output = subprocess.run([recipe, role], env=environment, check=True, capture_output=True).stdout
    return output.decode().split("\0")[:-1]


def manifests():
    return [
        each for file in CONFIG.glob("kubernetes/*.yaml") for each in yaml.safe_load_all(file.read_text())
    ]


def pods_in_manifests():
    specs = [each["spec"] for each in manifests()]
    return [spec.get("template") or spec["leaderWorkerTemplate"]["workerTemplate"] for spec in specs]


def commands_in_manifests(program):
    pods = [each["spec"] for each in pods_in_manifests()]
    commands = [each.get("command", []) + each.get("args", []) for pod in pods for each in pod["containers"]]
    return [words[words.index(program) :] for words in commands if program in words]


def json_values(command):
    return [json.loads(word) for word in command if word.startswith("{")]
