"""Rendering the Helm chart, and reading what it makes."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.deploy.programs import program

CHART = Path(__file__).parents[2] / "config/helm/pdproxy"
IMAGE = {"image": {"repository": "pdproxy"}}
OPERATORS = {
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "alerts": {"enabled": True},
    "route": {"enabled": True, "parentRefs": [{"name": "public"}], "hostnames": ["llm.example.com"]},
    "existingSecret": "keys",
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
}
"""The options that make custom resources."""
EVERYTHING = OPERATORS | {
    "dashboard": {"enabled": True},
    "usage": {"enabled": True, "storageClass": "fast"},
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"key": "proxies", "operator": "Exists"}],
    "podLabels": {"team": "llm"},
    "podAnnotations": {"note": "a: b"},
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
}


def helm(*words, values):
    """Raises a ValueError with Helm's message if it fails."""
    command = [program("helm"), *map(str, words), *(() if words[0] == "uninstall" else ("--values", "-"))]
    result = subprocess.run(command, input=json.dumps(IMAGE | values), text=True, capture_output=True)
    if result.returncode:
        raise ValueError(result.stdout + result.stderr)
    return result.stdout


class Rendered:
    def __init__(self, release="pdproxy", **values):
        text = helm("template", release, CHART, "--namespace", "llm", values=values)
        self.objects = [each for each in yaml.safe_load_all(text) if each]
        self.name = self.all("ServiceAccount")[0]["metadata"]["name"]

    def all(self, *kinds):
        return [each for each in self.objects if each["kind"] in kinds]

    def one(self, *kinds, suffix=""):
        (found,) = [each for each in self.all(*kinds) if each["metadata"]["name"] == self.name + suffix]
        return found

    @property
    def config(self):
        return self.one("ConfigMap")["data"]["pdproxy.yaml"]

    @property
    def pod(self):
        return self.one("Deployment", "StatefulSet")["spec"]["template"]

    @property
    def container(self):
        return self.pod["spec"]["containers"][0]
