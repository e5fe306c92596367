"""The command line: `gpusteward` and `kubectl gpu`.

`entry` starts a command from `commands/`. A command reads a `cluster`, a `host` or files
(`inputs`), may dry-run a change with `plan/`, and prints its result with `render/` and `output`.
"""
