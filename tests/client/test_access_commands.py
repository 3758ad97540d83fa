"""The commands that create an admin token and that sign in."""

from fedledger_node.access.sign_in import SignInSettings
from tests.node.access.example import run_example_node
from tests.support.command import run_fedledger, run_fedledger_json
from tests.support.slapd import build_group_dn, run_slapd


def test_new_admin_token_is_issued_while_node_runs(nodes):
    node = nodes.running.nodes[3]
    run_fedledger("node", "--dir", nodes.directory / node.name, "--new-admin-token")
    tokens = run_fedledger_json("token", "list", *nodes.get_command_options(3))
    issuers = [token["issued_by"] for token in tokens if token["person"] == "admin"]
    assert issuers == ["operator", "operator"]


def test_sign_in_writes_token_only_to_private_file(tmp_path_factory, tmp_path):
    token_file = tmp_path / "ada.token"
    with run_slapd(tmp_path_factory.mktemp("slapd"), {"ada": "engine"}, {"risk": ["ada"]}) as slapd:
        groups = {"approver": [build_group_dn("risk")]}
        settings = SignInSettings(**slapd.get_settings(), groups=groups)
        with run_example_node(tmp_path, settings) as (url, access):
            arguments = ["token", "sign-in", "ada", "--out", token_file, "--node", url]
            process = run_fedledger(*arguments, input="engine\n", start_new_session=True)
            token = token_file.read_text().strip()
            assert access.tokens.verify(token).roles == {"approver"}
    assert token not in process.stdout + process.stderr
    assert token_file.stat().st_mode & 0o077 == 0
