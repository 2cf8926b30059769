"""The alert rules and the dashboard."""

import json
import re
from pathlib import Path

import yaml

from logparity_proxy.web.metrics import Metrics
from tests.deploy.tools import DEPLOY, output

ALERTS = DEPLOY / "monitoring/alerts.yaml"
CASES = Path(__file__).with_name("alerts_test.yaml")


def dashboard_queries():
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    return [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]


def test_each_alert_fires_when_it_should():
    output("promtool", "test", "rules", CASES)
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == set(
        re.findall(r"alertname: (\w+)", CASES.read_text())
    )


def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"panel:{number}", "expr": query} for number, query in enumerate(dashboard_queries())]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(rules)} rules found" in output("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_both_name_only_metrics_that_exist():
    named = re.findall(r"logparity_\w+", " ".join([ALERTS.read_text(), *dashboard_queries()]))
    exported = re.findall(r"# TYPE (\w+)", Metrics().as_text().decode())
    assert {name.removesuffix("_bucket") for name in named} <= set(exported)
