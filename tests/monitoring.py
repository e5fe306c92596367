"""The chart's monitoring files, and the programs that read them."""

import json
import subprocess

import yaml

from gpusteward_lab.tools import conda, debian, pins
from gpusteward_lab.tools.cache import Cache, default_root
from tests.support import CHECKOUT

CHART = CHECKOUT / "charts/gpusteward"
FILES = CHART / "files"
RULES = yaml.safe_load((FILES / "alerts.yaml").read_text())
ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]

_CACHE = Cache(default_root(), print)


def program(name):
    return debian.programs(_CACHE, name) / name


def succeed(*argv, input=None):
    done = subprocess.run(argv, input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(*values, chart=CHART, files=()):
    """Return the chart's objects, by kind and name."""
    helm = conda.environment(_CACHE, "kubernetes") / "bin/helm"
    flags = [f"--set={value}" for value in ("image.repository=r.example", *values)]
    flags += [f"--values={file}" for file in files]
    flags += ["--namespace=gpusteward", f"--kube-version={pins.KUBERNETES}"]
    objects = filter(
        None, yaml.safe_load_all(succeed(helm, "template", "gpusteward", chart, *flags))
    )
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}
