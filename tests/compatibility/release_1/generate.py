"""Generate this directory's fixtures by running release 1 (commit 478768a).

Run it from the repository's root, with the interpreter of a checkout of that commit:

    PYTHONPATH=. RELEASE_CHECKOUT/.venv/bin/python tests/compatibility/release_1/generate.py

Set the clock to February 2026 for the run, so that the stored times are in the past of any machine
that runs the tests.

It writes `stored.tar.xz`, `digests.json`, `interfaces/` and `examples/`. All rows are simulated,
and all keys, tokens and passwords are throwaway values. A failing test is never a reason to run it
with later code: the fixtures stand for what users have stored.
"""

import json
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

import polars as pl

from fedledger import Budget, LocalRequest, RoundRequest, ScheduleRequest, TrialRequest, VotingRule
from fedledger.demo.simulator import simulate
from tests.compatibility import scenarios
from tests.compatibility.interfaces import SOURCE_ROOT, STATIC_INTERFACES, describe_running_services
from tests.compatibility.services import (
    ARCHIVE,
    BANKS,
    ConsortiumProcesses,
    extract_archive,
    run_command,
)

RELEASE_COMMIT = "478768a"
OUTPUT_DIRECTORY = Path(__file__).parent
EXTERNAL_SIGNER_ADDRESS = "0x" + "12" * 20

RECORDED_PATHS = [
    *("/v1/members", "/v1/datasets", "/v1/agreements", "/v1/rounds", "/v1/models"),
    *(f"/v1/models/{model}/versions" for model in ("fraud", "private", "own")),
    *(f"/v1/models/fraud/{name}" for name in ("decisions", "evaluations", "budget", "rule")),
    *("/v1/models/fraud/verdicts", "/v1/models/fraud/versions/1/joint-evaluation"),
    *("/v1/models/own/versions/2/trial", "/v1/serving", "/v1/serving/fraud/history"),
    *("/v1/scoring/fraud", "/v1/decisions", "/v1/decisions/1?reasons=5"),
    *("/v1/schedules", "/v1/tokens", "/v1/audit?limit=1000"),
]


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_inputs(directory):
    """Write the task, the banks' rows, late labels and payments. Return the source key."""
    directory.mkdir()
    simulation = simulate(len(BANKS), cards=200, days=30)

    # The categories of `merchant` are not declared, so they are hashed under the category key.
    task = simulation.task.to_toml().replace('"amount",', '"amount",\n    "merchant",', 1)
    task = task.replace("[columns]\n", '[columns]\nmerchant = "category"\n')
    (directory / "task.toml").write_text(f'id = "id"\ncategory_key = "{"5a" * 32}"\n{task}')

    def add_columns(rows, prefix):
        index = pl.int_range(pl.len())
        merchant = pl.format("{}-{}", "category", index % 2)
        return rows.with_columns(id=pl.format(prefix + "-{}", index), merchant=merchant)

    for bank, rows in zip(BANKS, simulation.banks, strict=True):
        add_columns(rows, bank).write_csv(directory / f"{bank}.csv")
    later = add_columns(simulation.later[0], "later")
    later.write_parquet(directory / "later.parquet")
    (directory / "labels.csv").write_text(
        "id,is_fraud,known_at\nnorth-10,yes,2026-01-20\nnorth-11,no,2026-01-21\n"
    )

    payments = json.loads(later.drop("is_fraud").write_json())
    burst = [
        payments[40] | {"id": f"burst-{minute}", "time": f"2026-01-22 12:0{minute}:00"}
        for minute in range(4)
    ]
    write_json(directory / "scored_payments.json", [*payments[:20], *burst[:3]])
    write_json(directory / "next_payment.json", burst[3])
    write_json(directory / "payments.json", payments[100:])

    files = [f"{name}.csv" for name in (*BANKS, "labels")]
    run_command("data", "sign", *files, "--key", "source.pem", "--new-key", cwd=directory)
    return json.loads((directory / "north.csv.sig").read_text())["source_key"]


def create_consortium(processes):
    """Create the keystores, start the chain, deploy the contract and distribute its file."""
    directory = processes.directory
    processes.start_services("chain")
    for name in (*BANKS, "hub", "external"):
        (directory / name).mkdir()
        (directory / f"{name}.password").write_text(f"throwaway password of {name}\n")
        options = ["--name", name, "--password-file", f"{name}.password"]
        options += ["--signer-address", EXTERNAL_SIGNER_ADDRESS] if name == "external" else []
        card = run_command("key", f"{name}/keystore.json", *options, cwd=directory)
        (directory / f"{name}.card").write_text(card)
    run_command(
        *("deploy", *(f"{bank}.card" for bank in BANKS), "--hub-card", "hub.card"),
        *("--rpc", processes.urls["chain"], "--rpc-token-file", "chain/token"),
        *("--hub-url", processes.urls["hub"]),
        cwd=directory,
    )
    for bank in BANKS:
        (directory / "consortium.json").copy_into(directory / bank)


def train_models(clients, directory):
    """Publish a version of every kind of model, and save each one's file under `models/`."""
    south = clients[1]
    terms = scenarios.PERMISSIVE_TERMS
    shared = scenarios.create_agreement(clients, directory, "fraud", "transactions", **terms)
    terms = {"epsilon": 1000, "rows_per_card": 20}  # So few rows tolerate little noise.
    private = scenarios.create_agreement(clients, directory, "private", "transactions", **terms)
    plans = {"private": {"parameters": {"trees": 6}, "budget": 0.5}} | {
        family: {"family": family, "parameters": parameters}
        for family, parameters in scenarios.FAMILY_PARAMETERS.items()
    }
    plans["averaged_trees"] = plans["boosted_trees"] | {"mode": "averaged"}
    plans["averaged_logistic"] = plans["logistic_regression"] | {"mode": "averaged"}
    plans["ensemble"] = {"family": "ensemble", "members": (1, 2)}
    plans["boosted_trees"]["evaluate"] = True

    (directory / "models").mkdir()
    for name, plan in plans.items():
        published = scenarios.train_version(south, private if name == "private" else shared, **plan)
        content = south.models.download(published.model, published.version)
        (directory / "models" / f"{name}.fedledger").write_bytes(content)
    return list(plans)


def use_node_features(clients, directory):
    """Make the node `north` store every kind of record."""
    north, south, _ = clients
    inputs = directory / "inputs"

    request = LocalRequest(dataset="transactions", agreement=1, parameters={"trees": 3})
    north.local.train("own", request)
    south.local.train("own", request.model_copy(update={"parameters": {"trees": 4}}))
    south.local.share("own", 2)
    north.local.try_shared("own", 2, TrialRequest(dataset="transactions", agreement=1))

    north.evaluations.set_budget("fraud", Budget(alerts_per_day=7))
    north.evaluations.run("fraud", 1)
    north.evaluations.set_rule("fraud", VotingRule(tolerance=1, min_frauds=1, automatic=False))
    scenarios.promote_version(clients, 1)
    scenarios.promote_version(clients, 2)
    for client in clients[::2]:
        client.models.roll_back("fraud", 1)
    for client in clients[::2]:
        client.models.revoke("fraud", 4)
    north.serving.pin("fraud", 1)
    north.serving.refuse("fraud", 5)
    schedule = ScheduleRequest(
        round=RoundRequest(agreement=1), every_seconds=86_400, first="2199-01-01T00:00:00Z"
    )
    north.schedules.add(schedule)

    for person, role in [("payments", "scorer"), ("revoked", "viewer")]:
        issued = north.access.issue(person, [role])
        (directory / "north" / f"{person}.token").write_text(issued.token + "\n")
    north.access.revoke(issued.id)

    north.evaluations.calibrate("fraud", 1)
    north.scoring.configure("fraud", keep_days=36_600, shadow=2)
    north.scoring.score(json.loads((inputs / "scored_payments.json").read_text()))
    north.scoring.label(
        [{"decision": 1, "fraud": True}, {"transaction": "later-2", "fraud": False}]
    )

    north.models.pull("fraud", 1)
    south.members.rotate_keys()
    (directory / "evidence.zip").write_bytes(north.models.evidence("fraud"))


def run_consortium(directory):
    """Run the consortium in `directory`, stop it, and return the results that tests expect."""
    source_key = write_inputs(directory / "inputs")
    with ConsortiumProcesses(directory) as processes:
        create_consortium(processes)
        processes.start_services("hub", *BANKS, node_options=["--source-key", source_key])
        clients = [processes.create_client(bank) for bank in BANKS]
        scenarios.register_datasets(clients, directory, "transactions")
        model_names = train_models(clients, directory)

        # The chain takes its first snapshot at block 250, and each registration mines a block.
        content = (directory / "models" / "decision_tree.fedledger").read_bytes()
        for _ in range(150):
            clients[2].local.register("padding", content)
        use_node_features(clients, directory)

        responses = {path: processes.get_json("north", path) for path in RECORDED_PATHS}
        options = ["--dir", "north", "--password-file", "north.password"]
        run_command("node", "backup", "north.backup", *options, cwd=directory)

    export = ["models/boosted_trees.fedledger", "--format", "mlflow", "--out", "mlflow"]
    run_command("export", *export, cwd=directory)
    return {
        "source_key": source_key,
        "responses": responses,
        "scores": {name: scenarios.score_model_file(directory, name) for name in model_names},
        "evidence": json.loads(run_command("verify", directory / "evidence.zip", "--json")),
    }


def record_digests(processes):
    """Train each family, mode and averaging rule with `blur=0`, and record the digests."""
    plans = {
        f"{family}-{mode}": {"family": family, "mode": mode, "parameters": parameters | {"blur": 0}}
        for family, parameters in scenarios.FAMILY_PARAMETERS.items()
        for mode in ("joint", "averaged")
        if family != "neural_network"  # JAX's results depend on the processor.
    }
    for rule in scenarios.AVERAGING_RULES:
        plans[f"logistic_regression-{rule}"] = plans["logistic_regression-averaged"] | {
            "aggregation": rule
        }
    plans["naive_bayes-homomorphic"] = plans["naive_bayes-joint"] | {"aggregation": "homomorphic"}

    clients = [processes.create_client(bank) for bank in BANKS]
    agreement_id = scenarios.create_noiseless_agreement(clients, processes.directory, "baseline")
    cases = {}
    for name, plan in plans.items():
        published = scenarios.train_version(clients[0], agreement_id, **plan)
        cases[name] = {"plan": plan, "digest": published.digest}
    write_json(OUTPUT_DIRECTORY / "digests.json", cases)


def write_archive(directory):
    def reset_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(directory.iterdir()):
            if path.suffix != ".log":
                archive.add(path, path.name, filter=reset_owner)


def write_interfaces(interfaces):
    (OUTPUT_DIRECTORY / "interfaces").mkdir(exist_ok=True)
    for name, lines in interfaces.items():
        text = "".join(f"{line}\n" for line in sorted(set(lines)))
        (OUTPUT_DIRECTORY / "interfaces" / f"{name}.txt").write_text(text)


def write_examples():
    """Copy the tutorial's shell blocks and every page's Python blocks from the released docs."""
    directory = OUTPUT_DIRECTORY / "examples"
    directory.mkdir(exist_ok=True)
    for page in [SOURCE_ROOT / "README.md", *SOURCE_ROOT.glob("docs/*.md")]:
        blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())
        python_blocks = [text for language, text in blocks if language == "python"]
        for number, text in enumerate(python_blocks, 1):
            (directory / f"{page.stem}_{number}.txt").write_text(text)
        if page.stem == "tutorial":
            script = "".join(text for language, text in blocks if language == "sh")
            (directory / "tutorial.sh").write_text(script)


def main():
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=SOURCE_ROOT, text=True)
    if not commit.startswith(RELEASE_COMMIT):
        raise SystemExit(f"fedledger is imported from commit {commit[:7]}, not {RELEASE_COMMIT}.")
    write_examples()
    write_interfaces({name: describe() for name, describe in STATIC_INTERFACES.items()})

    with tempfile.TemporaryDirectory() as original, tempfile.TemporaryDirectory() as copy:
        original = Path(original)
        expected = run_consortium(original)
        write_archive(original)

        # What the release does next is recorded on a copy, so the archive does not contain it.
        with ConsortiumProcesses(extract_archive(Path(copy))) as processes:
            processes.start_services("chain", "hub", *BANKS)
            decision = scenarios.score_next_payment(processes.create_client("north"), original)
            expected["next_decision"] = decision.model_dump(mode="json", exclude={"time"})
            write_json(original / "expected.json", expected)
            write_archive(original)
            write_interfaces(describe_running_services(processes))
            record_digests(processes)


if __name__ == "__main__":
    main()
