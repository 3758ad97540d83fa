"""The lifetime of a bank's secret weight."""

from fedledger_node.rounds.long_term_keys import derive_roster_weight
from fedledger_registry.identity import Identity, RandomSecret, load_identity, save_identity


def test_weight_depends_only_on_bank_and_set_of_members(tmp_path):
    identity = Identity()
    secret = RandomSecret()
    save_identity(tmp_path / "keystore", identity.derive_rotated().derive_rotated(), secret)
    rotated = load_identity(tmp_path / "keystore", secret)

    weight = derive_roster_weight(identity, ["a", "b", "c"])

    assert derive_roster_weight(rotated, ["c", "a", "b"]) == weight
    assert derive_roster_weight(identity, ["a", "b", "c", "d"]) != weight
    assert derive_roster_weight(Identity(), ["a", "b", "c"]) != weight
