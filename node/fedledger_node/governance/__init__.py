"""Signing agreements, voting rules, automatic votes and the evidence for an auditor."""
