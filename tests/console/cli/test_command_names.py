"""The names of commands and flags, which users' scripts depend on."""

import typer.main

from affectloop.console.cli import app

EXPECTED_FLAGS_BY_COMMAND = {
    "demo": "--headless --trials --seed --effect --speed --policy --pictures --norms --out --config",
    "init": "--config",
    "keys": "--out --config",
    "check": "--json --config",
    "run": "--participant --resume --out --config",
    "recover": "--out",
    "unblind": "",
    "console": "--config",
    "present": "--paradigm --pictures --norms --seed --start-at --config",
    "simulate": "--out --trials --seed --effect --speed --markers --no-markers --config",
    "replay": "--out --positive --negative --speed --lsl --config",
    "listen": "--topic --address --after --follow --config",
    "evaluate": "--model --protocol --permutations --tune --offline --positive --negative --cluster --json --config",
    "calibrate": "--out --positive --negative --config",
    "gaze": "--objects --out --json --config",
    "report": "--out --config",
    "export": "--out --config",
    "index": "--library --norms --captions --model --device --cluster --json --config",
    "search": (
        "--library --image --text --valence -k --feeling --participant --pooled --gaze "
        "--ranker --device --json --config"
    ),
    "serve": "--library --port --device --config",
    "learn": "--library --config",
    "forget": "--library --config",
    "saliency": "--out --model --device --config",
    "score-saliency": "--fixations --model --objects --held-out --px-per-degree --device --json --config",
    "train saliency": "--fixations --out --trunk --epochs --px-per-degree --device --config",
    "train valence": "--norms --out --device --config",
}


def collect_flags(group, prefix=""):
    """Return the space-separated flags of each command in `group` and its subgroups, by full command name."""
    flags_by_command = {}
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            flags_by_command |= collect_flags(command, f"{prefix}{name} ")
            continue
        flags = []
        for parameter in command.params:
            if parameter.param_type_name == "option":
                flags += parameter.opts + parameter.secondary_opts
        flags_by_command[prefix + name] = " ".join(flags)
    return flags_by_command


def test_commands_and_flags_keep_their_names():
    assert collect_flags(typer.main.get_command(app)) == EXPECTED_FLAGS_BY_COMMAND
