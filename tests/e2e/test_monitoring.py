"""A real Prometheus, with the chart's own scrape config, rules and dashboard."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from gpusteward_lab.cluster.network import API_ADDRESS
from tests.monitoring import FILES, QUERIES, program
from tests.support import CHECKOUT, eventually

ASK = """
import json, sys, urllib.parse, urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
def ask(query):
    url = "http://127.0.0.1:9090/api/v1/query?" + urllib.parse.urlencode({"query": query})
    return json.load(direct.open(url))["data"]["result"]
print(json.dumps([ask(each) for each in sys.argv[1:]]))
"""


@pytest.fixture
def ask(cluster, tmp_path):
    """Prometheus runs on a node, from where the pods can be reached."""
    access = json.loads(cluster.lab.kubeconfig.read_text())
    access["clusters"][0]["cluster"]["server"] = f"https://{API_ADDRESS}"
    (tmp_path / "kubeconfig").write_text(json.dumps(access))
    config = yaml.safe_load((FILES / "prometheus.yaml").read_text())
    config |= {"rule_files": [str(FILES / "alerts.yaml")], "global": {"evaluation_interval": "2s"}}
    for job in config["scrape_configs"]:
        job["scrape_interval"] = "5s"
        job["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(tmp_path / "kubeconfig")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"]
    flags += ["--web.listen-address=127.0.0.1:9090", "--log.level=warn"]
    started = f'echo $$ >{tmp_path}/pid; exec "$@"'
    argv, env = cluster.lab.command(
        "d", ["sh", "-c", started, "-", str(program("prometheus")), *flags]
    )

    def results(*queries):
        done = cluster.lab.exec("d", [sys.executable, "-c", ASK, *queries])
        return json.loads(done.stdout) if done.returncode == 0 else [[]] * len(queries)

    with subprocess.Popen(argv, env={k: v for k, v in env.items() if "proxy" not in k.lower()}):
        yield results
        cluster.on("d", "sh", "-c", f"kill $(cat {tmp_path}/pid)")


def test_every_query_of_the_dashboard_has_an_answer(cluster, ask):
    cluster.hold("train", {"nvidia.com/gpu": 1}, "a")
    cluster.fault("b", "off-bus", 7)
    cluster.fault("c", "busy")
    cluster.label("c", "gpusteward.io/profile=missing")
    try:
        queries = [e.replace("$node", ".*").replace("$__rate_interval", "1m") for e in QUERIES]
        eventually(
            lambda: [q for q, found in zip(queries, ask(*queries), strict=True) if not found], []
        )

        def labels(query, name):
            return sorted(series["metric"].get(name) for series in ask(query)[0])

        for name in (
            "utilization_ratio",
            "memory_used_bytes",
            "temperature_celsius",
            "power_watts",
        ):
            query = f"count by (vendor) (gpusteward_gpu_{name})"
            eventually(lambda query=query: labels(query, "vendor"), ["amd", "intel", "nvidia"])
        assert labels('DCGM_FI_DEV_GPU_UTIL{pod!=""}', "pod") == ["train"]
        assert labels("gpu_health == 0", "gpu_id") == ["7"]
        eventually(lambda: labels("ALERTS", "alertname"), ["GPUNodeFailed", "GPUUnusable"])

        manual = (CHECKOUT / "docs/reference/metrics.md").read_text()
        served = labels('count by (__name__) ({__name__=~"gpusteward_.+"})', "__name__")
        assert [
            e for e in served if f"`{re.sub('_(bucket|sum|count)$', '', e)}`" not in manual
        ] == []
    finally:
        cluster.label("c", "gpusteward.io/profile-")


@pytest.mark.parametrize("component", ["controller", "agent"])
def test_each_line_of_a_log_is_an_object(cluster, component):
    name = cluster.operator_pods(component)[0]["metadata"]["name"]
    lines = cluster.kubectl("logs", "--namespace=gpusteward", name).splitlines()
    assert lines
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in lines)
