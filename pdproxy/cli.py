"""The `pdproxy` command. Each subcommand imports what it needs, so that none slows the others' start."""

import argparse
import difflib
import sys
from collections.abc import Sequence

from pdproxy import __version__
from pdproxy.commands import admin_client, compare, drain, explain, status
from pdproxy.config import ConfigError, Source, compat, flags
from pdproxy.fleet.settings import ROLES
from pdproxy.settings import Settings

_TAKING_SETTINGS = {
    "serve": "Run the proxy.",
    "check": "Try the settings and the engines, and say what is wrong.",
}
_ASKING_A_PROXY = {"status": status, "drain": drain, "explain": explain, "compare": compare}
_ABOUT_SETTINGS = """
A setting has one name as a flag (--ttft-target), as a variable (PDPROXY_TTFT_TARGET)
and in the config file (ttft_target). A flag beats a variable, which beats the file.

examples:
  One prefill server and one decode server, both vLLM:
    pdproxy {command} --prefill http://p1:8000 --decode http://d1:8000

  SGLang, with the prefill server's bootstrap port:
    pdproxy {command} --engine sglang --prefill http://p1:30000 8998 --decode http://d1:30000

  Engines that each do both prefill and decode:
    pdproxy {command} --unsplit http://e1:8000 http://e2:8000

  One of several replicas, which act as one router through Redis:
    pdproxy {command} --config pdproxy.yaml --host 0.0.0.0 --redis-url redis://redis:6379
"""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["usage"]:
            return _usage(words[1:])
        if words and words[0] in _ASKING_A_PROXY:
            return _ask_a_proxy(words[0], words[1:])
        command, source = read_command(words)
        settings = source.load()
        if command == "check":
            from pdproxy.check import run

            return run(settings)
        from pdproxy.process.serve import serve

        return serve(settings, source)
    except (ConfigError, admin_client.AdminError) as error:
        print(f"pdproxy: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `pdproxy status | head`.
        return 141


def read_command(words: list[str]) -> tuple[str, Source]:
    arguments, unknown = _parser().parse_known_args(compat.translate(words))
    source = flags.read_flags(arguments)
    # A word after a refused flag is taken for its value.
    refused = [word for at, word in enumerate(unknown) if not at or word.startswith("--")]
    problems = [*dict.fromkeys(map(_explain, refused)), *compat.problems(words), *source.bad_flags()]
    if len(problems) > 1:
        raise ConfigError("\n  ".join([f"the command line has {len(problems)} problems:", *problems]))
    if problems:
        raise ConfigError(problems[0])
    return arguments.command, source


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pdproxy", description="A proxy for split prefill and decode engines.")
    parser.add_argument("--version", action="version", version=f"pdproxy {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _TAKING_SETTINGS.items():
        command = commands.add_parser(
            name,
            help=purpose,
            usage=f"pdproxy {name} (--prefill URL --decode URL | --config FILE) [options]",
            description=purpose + "\n" + _ABOUT_SETTINGS.format(command=name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        flags.add_flags(command)
    for name, module in _ASKING_A_PROXY.items():
        commands.add_parser(name, help=module.PURPOSE)
    commands.add_parser("usage", help="Add up usage records.")
    return parser


def _ask_a_proxy(name: str, words: list[str]) -> int:
    command = _ASKING_A_PROXY[name]
    parser = argparse.ArgumentParser(
        f"pdproxy {name}",
        description=f"{command.PURPOSE}\n\n{command.DETAILS}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    admin_client.add_arguments(parser)
    arguments = parser.parse_args(words)
    return int(command.run(arguments, admin_client.AdminClient(arguments)))


def _usage(words: list[str]) -> int:
    from pdproxy.billing import command

    parser = argparse.ArgumentParser("pdproxy usage", description="Add up usage records.")
    command.add_arguments(parser)
    return command.main(parser.parse_args(words))


def _explain(word: str) -> str:
    if not word.startswith("--"):  # It may be a key.
        return "a value has no flag before it. `pdproxy serve --help` lists the flags."
    flag = word.partition("=")[0]
    name = flag[2:].lower().replace("-", "_")
    if advice := compat.advice(flag):
        return f"{flag}: {advice}"
    for close in difflib.get_close_matches(name, Settings.model_fields, 1):
        if flags.has_flag(Settings.model_fields[close]) or close in ROLES:
            return f"{flag}: no such flag. Did you mean --{close.replace('_', '-')}?"
        return f"{flag}: no such flag. Set `{close}` in a --config file."
    return f"{flag}: no such flag. `pdproxy serve --help` lists them."
