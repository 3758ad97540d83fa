"""The shipped Prometheus alert rules, checked by promtool."""

import re

from tests.support.metrics import ALERT_RULES_FILE, run_promtool

UNIT_TEST_FILE = ALERT_RULES_FILE.with_name("alerts_test.yml")


def test_rules_are_valid_and_pass_their_unit_tests():
    run_promtool("check", "rules", ALERT_RULES_FILE)
    run_promtool("test", "rules", UNIT_TEST_FILE)


def test_every_alert_has_a_unit_test():
    alerts = re.findall(r"- alert: (\w+)", ALERT_RULES_FILE.read_text())
    assert alerts
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", UNIT_TEST_FILE.read_text()))
