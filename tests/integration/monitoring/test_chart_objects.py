"""The chart's values for a monitoring stack."""

import json
import shutil

import pytest
import yaml

from tests.monitoring import CHART, DASHBOARD, RULES, render

PARTS = {
    "serviceMonitor": {
        (kind, f"gpusteward-{component}")
        for kind in ("Service", "ServiceMonitor")
        for component in ("agent", "controller", "dcgm-exporter", "amd-metrics-exporter")
    },
    "alerts": {("PrometheusRule", "gpusteward")},
    "dashboard": {("ConfigMap", "gpusteward-dashboard")},
}
ALL = [f"monitoring.{component}.enabled=true" for component in PARTS]


@pytest.mark.parametrize("part", PARTS)
def test_each_value_adds_its_own_objects_with_the_labels_that_select_them(part):
    found = render(f"monitoring.{part}.enabled=true", f"monitoring.{part}.labels.release=mine")
    assert found.keys() - render().keys() == PARTS[part]
    for key in PARTS[part]:
        assert (found[key]["metadata"]["labels"].get("release") == "mine") == (key[0] != "Service")


def test_the_objects_hold_the_plain_files_and_follow_the_settings():
    found = render(*ALL, "monitoring.dashboard.namespace=g,monitoring.serviceMonitor.interval=1m")
    config_map = found["ConfigMap", "gpusteward-dashboard"]
    assert json.loads(config_map["data"]["gpusteward.json"]) == DASHBOARD
    assert config_map["metadata"]["namespace"] == "g"
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert found["PrometheusRule", "gpusteward"]["spec"] == RULES
    assert found["ServiceMonitor", "gpusteward-agent"]["spec"]["endpoints"][0]["interval"] == "1m"


def test_reused_values_from_before_monitoring_give_the_same_objects(tmp_path):
    """With --reuse-values, Helm puts the old chart's defaults in place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    values = yaml.safe_load((chart / "values.yaml").read_text())
    del values["monitoring"]
    (chart / "values.yaml").write_text(yaml.safe_dump(values))
    ours = set().union(*PARTS.values())
    assert not render(chart=chart).keys() & ours
    reused, fresh = render(*ALL, chart=chart), render(*ALL)
    assert {key: reused[key] for key in ours} == {key: fresh[key] for key in ours}
