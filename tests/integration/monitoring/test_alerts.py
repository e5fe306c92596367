"""Each alert fires when it should and only then, as promtool sees it."""

import re

import pytest
import yaml

from tests.monitoring import ALERTS, FILES, QUERIES, program, succeed
from tests.support import CHECKOUT

GPU = 'node="a",vendor="amd",gpu="3",address="0000:1a:00.0"'
ALWAYS, NEVER = "1x180", "0x180"  # a sample each minute
FAULT = {f'gpusteward_gpu_verdict{{{GPU},result="Fault",reason="OffBus"}}': ALWAYS}
QUARANTINED, DRAINED = f"gpusteward_gpu_quarantined{{{GPU}}}", f"gpusteward_gpu_drained{{{GPU}}}"
UNREADY = 'gpusteward_node_unready{node="a",reason="OffBus"}'
UNSETTLED = 'gpusteward_node_unsettled{{node="a",state="{}",reason="Why"}}'.format
GIVEN_UP = 'gpusteward_changes_total{event="given_up"}'
BLOCKED = "gpusteward_budget_blocked_seconds"
FAILING = 'gpusteward_queue_failing{queue="node"}'
UP = 'up{job="gpusteward-agent",node="a"}'
AWAITING_WORK = 'gpusteward_node_awaiting_work_seconds{node="a"}'
EDIT = 'node="c",what="GPUProfile small",cause="it leaves no device"'
REMEDY = 'node="c",reason="OffBus",cause="after 2 x Reboot"'
HALTED_EDIT = f'gpusteward_rollout_halted{{kind="Revision",{EDIT}}}'
HALTED_REMEDY = f'gpusteward_rollout_halted{{kind="Remedy",what="the remedy",{REMEDY}}}'
HALTED_SELECTOR = 'gpusteward_rollout_halted{kind="Selector",what="the selector",cause="they go"}'
FAILED_OFF_BUS = UNSETTLED("failed").replace("Why", "OffBus")


def verdict(result, reason):
    return {f'gpusteward_gpu_verdict{{{GPU},result="{result}",reason="{reason}"}}': ALWAYS}


# The minute at which it fires, the series, and the labels that it fires with.
FIRES = {
    "GPURolloutHalted": (1, {HALTED_EDIT: NEVER}, EDIT),  # on one node, nobody else waits
    "GPURemedyHalted": (1, {HALTED_REMEDY: ALWAYS}, REMEDY),
    "GPUQuarantined": (1, {QUARANTINED: ALWAYS}, GPU),
    "GPUUnusable": (30, FAULT | {QUARANTINED: NEVER, DRAINED: NEVER}, GPU),
    "GPUNodeNotReady": (
        30,
        {UNREADY: "1x19 stale", UNREADY.replace("OffBus", "Rebooting"): "_x20 1x160"},
        'node="a"',
    ),
    "GPUNodeFailed": (15, {UNSETTLED("failed"): ALWAYS}, 'node="a"'),
    "GPUBudgetBlocked": (66, {BLOCKED: "0+60x180"}, ""),
    "GPUChangeAwaitsWork": (66, {AWAITING_WORK: "82800+60x180"}, 'node="a"'),
    "GPUChangesTimingOut": (70, {GIVEN_UP: "0x29 1x34 2x115"}, ""),
    "GPUStewardControllerDown": (20, {"gpusteward_nodes": "3x9 stale"}, ""),
    "GPUStewardReconcileFailing": (15, {FAILING: ALWAYS}, 'queue="node"'),
    "GPUStewardAgentUnreachable": (15, {UP: NEVER}, 'node="a"'),
}
SILENT = [
    ("GPURolloutHalted", {HALTED_REMEDY: ALWAYS}),
    ("GPURemedyHalted", {HALTED_EDIT: ALWAYS}),
    ("GPUChangeAwaitsWork", {AWAITING_WORK: "0+60x180"}),
    ("GPUQuarantined", {QUARANTINED: NEVER}),
    ("GPUUnusable", {f'gpusteward_gpu_verdict{{{GPU},result="Pass"}}': ALWAYS}),
    ("GPUUnusable", dict.fromkeys(FAULT, "1x10 stale")),  # repaired
    ("GPUUnusable", FAULT | {QUARANTINED: ALWAYS}),
    ("GPUUnusable", verdict("CouldNotCheck", "Drained") | {DRAINED: ALWAYS}),
    ("GPUUnusable", FAULT | {UNREADY: ALWAYS}),  # one alert for the node, not one for each GPU
    ("GPUNodeNotReady", {UNREADY: "1x20 stale"}),
    ("GPUNodeFailed", {UNSETTLED("pending"): ALWAYS}),
    ("GPUBudgetBlocked", {BLOCKED: "0+60x30 " * 6}),
    ("GPUChangesTimingOut", {GIVEN_UP: "0x29 1x150"}),
    (
        "GPUStewardControllerDown",  # another takes over
        {'gpusteward_nodes{pod="x"}': "3x9 stale", 'gpusteward_nodes{pod="y"}': "_x12 3x170"},
    ),
    ("GPUStewardReconcileFailing", {FAILING: "1x5 0x175"}),
    ("GPUStewardAgentUnreachable", {UP: ALWAYS, UP.replace("gpusteward-agent", "other"): NEVER}),
    ("GPUStewardAgentUnreachable", {UP: NEVER, UNREADY: ALWAYS}),
]


def check(folder, series, *expectations, value=1, **more):
    """An expectation is a minute, a query, and the series that it gives."""
    test = {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": values.strip()} for name, values in series.items()
        ],
        "promql_expr_test": [
            {
                "eval_time": f"{minute}m",
                "expr": query,
                "exp_samples": [{"labels": item, "value": value} for item in found],
            }
            for minute, query, found in expectations
        ],
    }
    file = folder / "test.yaml"
    file.write_text(
        yaml.safe_dump({"rule_files": [str(FILES / "alerts.yaml")], "tests": [test | more]})
    )
    succeed(program("promtool"), "test", "rules", file)


def firing(name):
    return f'ALERTS{{alertname="{name}",alertstate="firing"}}'


def test_promtool_accepts_the_rules_and_the_scrape_config():
    succeed(program("promtool"), "check", "rules", "--lint-fatal", FILES / "alerts.yaml")
    succeed(program("promtool"), "check", "config", "--lint-fatal", FILES / "prometheus.yaml")


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_fires_in_its_minute_and_names_its_subject(name, tmp_path):
    minute, series, labels = FIRES[name]
    query = f"max without (alertname, alertstate, severity) ({firing(name)})"
    check(tmp_path, series, (minute - 1, query, []), (minute, query, [f"{{{labels}}}"]))
    mentioned = re.findall(r"\$labels\.(\w+)", str(ALERTS[name]["annotations"]))
    assert set(mentioned) <= set(re.findall(r"(\w+)=", labels))


@pytest.mark.parametrize(("name", "series"), SILENT)
def test_an_alert_stays_silent(name, series, tmp_path):
    check(tmp_path, series, (180, f"max_over_time({firing(name)}[3h])", []))


def test_each_alert_is_seen_to_stay_silent_and_has_a_runbook():
    assert {name for name, _ in SILENT} == ALERTS.keys()
    page = (CHECKOUT / "docs/tasks/monitoring.md").read_text()
    assert re.findall(r"(?m)^### (GPU\w+)$", page) == list(ALERTS)


HALTED = {HALTED_REMEDY: ALWAYS}
ALL_THAT_FIRES = {
    "a node that waits for a halted remedy": (
        HALTED | FAULT | {UNREADY: ALWAYS, FAILED_OFF_BUS: ALWAYS},
        ["GPURemedyHalted"],
    ),
    "a GPU that waits for a halted remedy": (HALTED | FAULT, ["GPURemedyHalted"]),
    "another fault beside a halted remedy": (
        HALTED | verdict("Fault", "FatalXID") | {UNSETTLED("failed"): ALWAYS},
        ["GPURemedyHalted", "GPUUnusable", "GPUNodeFailed"],
    ),
    "a canary that is rolled back, and a node that waits": (
        {
            HALTED_EDIT: ALWAYS,
            UNSETTLED("failed").replace("Why", "RolledBack"): ALWAYS,
            UNSETTLED("pending").replace("Why", "RolloutHalted"): ALWAYS,
        },
        ["GPURolloutHalted"],
    ),
    "a drained GPU that needs replacing": (
        verdict("Fault", "RowRemapFailed") | {DRAINED: ALWAYS},
        ["GPUUnusable"],
    ),
}


@pytest.mark.parametrize(("series", "names"), ALL_THAT_FIRES.values(), ids=ALL_THAT_FIRES)
def test_each_trouble_has_one_alert(series, names, tmp_path):
    query = 'max by (alertname) (ALERTS{alertstate="firing"})'
    expected = [f'{{alertname="{name}"}}' for name in names]
    check(tmp_path, series | {"gpusteward_nodes": ALWAYS}, (60, query, expected))


@pytest.mark.parametrize(
    ("name", "series", "description"),
    [
        (
            "GPURolloutHalted",
            HALTED_EDIT,
            "Halted on the canary c: GPUProfile small (it leaves no device). Nodes that wait: 5. "
            "Revert or correct the edit, or run `gpusteward rollout resume`.",
        ),
        (
            "GPURolloutHalted",
            HALTED_SELECTOR,
            "Halted: the selector (they go). Nodes that wait: 5. "
            "Revert or correct the edit, or run `gpusteward rollout resume`.",
        ),
        (
            "GPURemedyHalted",
            HALTED_REMEDY,
            "The remedy for OffBus has not helped on c (after 2 x Reboot). Nodes that wait: 5. "
            "Mend the cause, or run `gpusteward rollout resume` to try it on another node.",
        ),
    ],
)
def test_a_halts_alert_says_what_failed_and_how_to_go_on(name, series, description, tmp_path):
    rule = ALERTS[name]
    kept = re.search(r"by \((.*?)\)", rule["expr"])[1].split(", ")
    labels = {key: text for key, text in re.findall(r'(\w+)="(.*?)"', series) if key in kept}
    alert = {
        "exp_labels": labels | rule["labels"],
        "exp_annotations": rule["annotations"] | {"description": description},
    }
    expected = [{"eval_time": "2m", "alertname": name, "exp_alerts": [alert]}]
    check(tmp_path, {series: "5x10"}, alert_rule_test=expected)


def test_the_dashboard_shows_what_is_halted_or_that_nothing_is(tmp_path):
    [query] = (query for query in QUERIES if "gpusteward_rollout_halted" in query)
    halted, over = (1, query, [f"{{{EDIT}}}"]), (9, query, ['{what="Nothing is halted"}'])
    check(tmp_path, {HALTED_EDIT: "0x4 stale"}, halted, over, value=0)
