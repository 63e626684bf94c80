import os
import shlex

import pytest

from pdproxy.cli import read_command


@pytest.fixture(autouse=True)
def _no_settings_in_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("PDPROXY_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The settings that `pdproxy serve` reads from flags, a file's contents and variables."""

    def load(flags="", file=None, **variables):
        words = ["serve", *shlex.split(flags)]
        if file is not None:
            (tmp_path / "c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            words += ["--config", str(tmp_path / "c.yaml")]
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return read_command(words)[1].load()

    return load
