"""Fuzzed evidence raises a clean error, even if a forger has rebuilt its manifest and its seal."""

import json

import pytest

from fedledger_registry.evidence.archive import pack_archive, unpack_archive
from fedledger_registry.evidence.report import build_report
from fedledger_registry.evidence.verify import verify
from fedledger_registry.storage.evidence_files import MANIFEST_FILE, SEAL_FILE, STATEMENTS_FILE
from tests.registry.evidence.forgery import forge_seal, rebuild_manifest
from tests.system.limits.mutation import mutate_bytes, mutate_document, run_fuzz_cases


def verify_and_format(evidence):
    return list(build_report(verify(evidence), None).format_lines())


def test_fuzzed_archive_raises_only_clean_errors(scenario):
    evidence = scenario.evidence

    def verify_mutation(rng):
        # Most mutations are in the central directory at the end, which no checksum covers.
        offset = rng.choice([0, len(evidence) - 500, len(evidence) - 500])
        verify_and_format(evidence[:offset] + mutate_bytes(rng, evidence[offset:]))

    assert run_fuzz_cases(verify_mutation, 60)["rejected"]


@pytest.mark.parametrize("name", [MANIFEST_FILE, STATEMENTS_FILE, SEAL_FILE])
def test_fuzzed_file_in_valid_archive_raises_only_clean_errors(scenario, name):
    files = unpack_archive(scenario.evidence)

    def verify_mutation(rng):
        lines = files[name].splitlines()
        index = rng.randrange(len(lines))
        if rng.randrange(4):
            lines[index] = json.dumps(mutate_document(rng, json.loads(lines[index]))).encode()
        else:
            lines[index] = mutate_bytes(rng, lines[index])
        mutated_files = files | {name: b"\n".join(lines) + b"\n"}
        if name == STATEMENTS_FILE:
            mutated_files = forge_seal(scenario, rebuild_manifest(mutated_files))
        verify_and_format(pack_archive(mutated_files))

    assert run_fuzz_cases(verify_mutation, 60)["rejected"]
