"""The command line: `gpusteward` and `kubectl gpu`.

`entry` starts a command from `commands/`. A command reads a `cluster`, a `host` or files
(`inputs`), may work on them with `plan/` or `convert/`, and prints with `render/` and `output`.
"""
