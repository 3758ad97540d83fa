"""The pages and the report in headless Chromium, against real nodes."""

import re
import tomllib
from contextlib import closing

import pytest
import urllib3

from fedledger import Client
from fedledger.demo.pages import create_sign_in_link, write_report
from fedledger_node.access.guard import install_guard
from fedledger_node.access.service import AccessControl
from fedledger_node.access.sign_in import SignInSettings
from fedledger_node.api import access as access_api
from fedledger_node.api.pages import create_page_router
from fedledger_node.features.task import Task
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.training.private import remove_history_steps
from fedledger_registry.errors import FedledgerError, UnauthenticatedError
from fedledger_registry.http.app import create_app
from tests.support.serving import serve_in_thread
from tests.support.slapd import build_group_dn, run_slapd
from tests.support.waiting import wait_until

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect

MARKUP = "</script><img src=x onerror=alert(1)><b>bold</b>"


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def confirm_action(page, name, *expected_texts):
    click_button(page, name)
    dialog = page.get_by_role("dialog")
    for text in expected_texts:
        expect(dialog).to_contain_text(text)
    if name == "Sign":
        dialog.get_by_role("combobox").select_option("rows")
    click_button(dialog, name)
    expect(dialog).to_have_count(0)


def navigate_to(page, route):
    """Navigate to `route`, and wait until the page is rendered."""
    page.evaluate(
        """route => new Promise(resolve => {
            if (location.hash === route) return resolve();
            addEventListener("hashchange", resolve, { once: true });
            location.hash = route;
        })""",
        route,
    )
    expect(page.locator(".page:not([aria-busy]) h1")).to_be_visible()


def crawl_pages(page):
    """Follow every link, and return each page's text by route.

    Asserts that no page shows an error or contains an injected element.
    """
    texts = {}
    pending_routes = {"#/overview"}
    while pending_routes:
        navigate_to(page, route := pending_routes.pop())
        texts[route] = page.locator("main").inner_text()
        assert not page.locator(".alerts .error, body img, body b").count(), texts[route]
        assert not re.search(r"undefined|NaN|\[object", texts[route]), texts[route]
        links = page.locator("a").evaluate_all("links => links.map(a => a.getAttribute('href'))")
        pending_routes |= set(links) - texts.keys()
    return texts


def open_signed_in_page(open_page, isolated_nodes, role):
    page = open_page(isolated_nodes.running.nodes[0].url)
    page.get_by_label("Token").fill(isolated_nodes.clients[0].access.issue(role, [role]).token)
    page.keyboard.press("Enter")
    return page


def promote_at_second_bank(isolated_nodes, model, number):
    assert isolated_nodes.clients[1].models.promote(model, number).voters == [
        isolated_nodes.running.nodes[1].name
    ]


def test_page_has_strict_csp_and_sets_no_cookie(isolated_nodes):
    headers = urllib3.request("GET", isolated_nodes.running.nodes[0].url).headers
    policy = headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy and "set-cookie" not in headers


def test_sign_in_requires_token_with_read_access(open_page, isolated_nodes):
    page = open_signed_in_page(open_page, isolated_nodes, "scorer")
    expect(page.get_by_role("alert")).to_contain_text("may only score")
    page.get_by_label("Token").fill("flt_wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not know the token")

    page = open_signed_in_page(open_page, isolated_nodes, "viewer")
    navigate_to(page, "#/rounds/999")
    expect(page.get_by_role("alert")).to_contain_text("999")
    click_button(page, "Sign out")
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()
    assert isolated_nodes.clients[0].access.tokens()[-1].revoked_at is None


def test_ldap_password_signs_in(open_page, tmp_path):
    with run_slapd(tmp_path, {"ada": "engine"}, {"risk": ["ada"]}) as slapd:
        settings = SignInSettings(
            **slapd.get_settings(), groups={"approver": [build_group_dn("risk")]}
        )
        app = create_app("Sign-in only")
        access = AccessControl(NodeDirectory(tmp_path), settings)
        app.include_router(create_page_router(has_ldap=True))
        app.include_router(access_api.create_router(access))
        install_guard(app, access)
        with closing(access), serve_in_thread(app) as url:
            page = open_page(url)
            for password, expected_text in (("wrong", "password is wrong"), ("engine", "approver")):
                page.get_by_label("Name").fill("Ada")
                page.get_by_label("Password").fill(password)
                click_button(page, "Sign in")
                expect(page.get_by_text(expected_text)).to_be_visible()


def test_link_token_is_removed_from_url_and_revoked_on_sign_out(open_page, isolated_nodes):
    node = isolated_nodes.running.nodes[0]
    page = open_page(link := create_sign_in_link(node))
    expect(page.get_by_text("demo visitor")).to_be_visible()
    assert page.url == f"{node.url}/#/overview"
    click_button(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    with pytest.raises(UnauthenticatedError, match="revoked"):
        Client(node.url, link.partition("=")[2]).members.me()


def test_approver_signs_follows_round_votes_pins_and_rolls_back(open_page, isolated_nodes):
    agreement = isolated_nodes.propose()
    node = isolated_nodes.clients[0]
    model = agreement.model
    for other_client in isolated_nodes.clients[1:]:
        other_client.agreements.sign(agreement.id, "rows")
    viewer = open_signed_in_page(open_page, isolated_nodes, "viewer")
    navigate_to(viewer, f"#/agreements/{agreement.id}")
    expect(viewer.locator(".page button")).to_have_count(0)
    viewer.close()

    page = open_signed_in_page(open_page, isolated_nodes, "approver")
    page.get_by_role("link", name=f"Agreement {agreement.id}").click()
    click_button(page, "Sign")
    page.keyboard.press("Escape")
    assert node.agreements.get(agreement.id).status == "proposed"
    confirm_action(page, "Sign", agreement.digest, "Participants see sums only")
    assert node.agreements.get(agreement.id).status == "in_force"

    navigate_to(page, f"#/rounds/{isolated_nodes.start(agreement, {'trees': 300}).id}")
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.get_by_role("link", name="Version 1").click()
    promote_at_second_bank(isolated_nodes, model, 1)
    confirm_action(page, "Vote to promote", node.models.version(model, 1).digest)
    expect(page.get_by_text("The vote carried")).to_be_visible()
    wait_until(lambda: node.serving.get(model).version == 1)

    isolated_nodes.train(agreement)
    wait_until(lambda: node.models.version(model, 2).held)
    navigate_to(page, f"#/models/{model}/2")
    confirm_action(page, "Pin", "at this bank only", "will serve version 2")
    assert node.serving.get(model).pinned == 2
    navigate_to(page, f"#/models/{model}")
    confirm_action(page, "Roll back here", "version 2", "will serve version 1")
    served = node.serving.get(model)
    assert (served.version, served.refused) == (1, [2])

    for voter in isolated_nodes.clients[1:3]:
        voter.models.promote(model, 2)
    isolated_nodes.clients[1].models.roll_back(model, 1)
    confirm_action(page, "Vote to roll back", "roll back to version 1", "will serve version 1")
    assert node.models.champion(model).number == 1

    for voter in isolated_nodes.clients[1:3]:
        voter.models.revoke(model, 1)
    navigate_to(page, "#/overview")
    expect(page.get_by_role("alert")).to_contain_text("Version 1 is revoked")


def test_private_agreement_is_signed_with_test_dataset_and_shows_budget_and_evaluation(
    open_page, isolated_nodes
):
    agreement = isolated_nodes.propose(
        task=remove_history_steps(isolated_nodes.simulation.task).to_toml(), epsilon=500
    )
    for bank_index, client in enumerate(isolated_nodes.clients):
        isolated_nodes.register(bank_index, "later", isolated_nodes.simulation.later[bank_index])
        if bank_index:
            client.agreements.sign(agreement.id, "rows", test_dataset="later")
    approver = open_signed_in_page(open_page, isolated_nodes, "approver")
    navigate_to(approver, f"#/agreements/{agreement.id}")
    click_button(approver, "Sign")
    dialog = approver.get_by_role("dialog")
    expect(dialog).not_to_contain_text("Percent to hold back")
    dialog.get_by_label("Data set to train on").select_option("rows")
    dialog.get_by_label("Data set to test on").select_option("later")
    click_button(dialog, "Sign")
    expect(approver.locator("body")).to_contain_text("This bank holds back later.")
    approver.close()
    isolated_nodes.train(agreement, budget=0.6, evaluate=True)
    isolated_nodes.clients[0].evaluations.run(agreement.model, 1)

    page = open_signed_in_page(open_page, isolated_nodes, "viewer")
    navigate_to(page, f"#/agreements/{agreement.id}")
    expect(page.locator("main")).to_contain_text(re.compile(r"60(\.0)?% spent"))
    expect(page.locator("main")).to_contain_text("ε = 500, δ = 1e-7")
    navigate_to(page, f"#/performance/{agreement.model}/1")
    expect(page.locator("main")).to_contain_text("Over all banks")
    expect(page.locator("main")).not_to_contain_text("Each alone")
    expect(page.locator("main")).to_contain_text("no gain under differential privacy")


def test_markup_in_member_or_model_name_is_rejected(isolated_nodes):
    node = urllib3.connection_from_url(isolated_nodes.running.nodes[0].url)
    token = isolated_nodes.clients[0].access.issue("admin", ["admin"]).token
    headers = {"authorization": f"Bearer {token}"}
    response = node.request("POST", "/v1/applications", json={"name": MARKUP}, headers=headers)
    assert response.status == 422 and "pattern" in response.json()["detail"]
    with pytest.raises(FedledgerError, match="model"):
        isolated_nodes.propose(model=MARKUP)


def test_markup_in_column_name_is_rendered_as_text_in_pages_and_report(
    open_page, isolated_nodes, tmp_path
):
    text = isolated_nodes.simulation.task.to_toml().replace('"distance_km"', "distance_km")
    task = Task.model_validate(tomllib.loads(text.replace("distance_km", f'"{MARKUP}"'))).with_key()
    for bank_index, table in enumerate(isolated_nodes.simulation.banks):
        isolated_nodes.register(bank_index, "marked", table.rename({"distance_km": MARKUP}))
    agreement = isolated_nodes.create_agreement("marked", task=task.to_toml())
    node = isolated_nodes.clients[0]
    model = agreement.model
    isolated_nodes.train(agreement)
    promote_at_second_bank(isolated_nodes, model, 1)
    assert isolated_nodes.clients[2].models.promote(model, 1).carried
    wait_until(lambda: node.serving.get(model).version)
    node.evaluations.run(model, 1)
    test_rows = (
        isolated_nodes.simulation.later[0]
        .head(300)
        .drop("is_fraud")
        .rename({"distance_km": MARKUP})
    )
    node.scoring.score(test_rows.cast({"time": str}).to_dicts(), model)
    node.access.issue(MARKUP, ["viewer"])

    write_report(
        report_file := tmp_path / "report.html", isolated_nodes.running.nodes, model, simulated=True
    )
    assert "flt_" not in report_file.read_text().replace("starts with flt_.", "")
    assert task.category_key not in report_file.read_text()
    for page in (
        open_page(report_file.as_uri()),
        open_signed_in_page(open_page, isolated_nodes, "admin"),
    ):
        texts = crawl_pages(page)
        navigate_to(page, f"#/drift/{model}")
        assert MARKUP in page.locator("main").inner_text()
        assert MARKUP in texts[f"#/agreements/{agreement.id}"] and MARKUP in texts["#/audit/node"]
        assert "Gain over training alone" in texts[f"#/performance/{model}/1"]
