from eth_utils.abi import event_abi_to_log_topic, function_abi_to_4byte_selector

from fedledger_registry.ledger import abi, protocol


def test_selector_and_topic_match_the_shipped_abi():
    entries = {entry.get("name"): entry for entry in abi.ABI}
    assert function_abi_to_4byte_selector(entries["submit"]) == protocol.SUBMIT_SELECTOR
    assert "0x" + event_abi_to_log_topic(entries["Recorded"]).hex() == protocol.RECORDED_TOPIC
