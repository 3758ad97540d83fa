"""The payment path: selecting a version, scoring, event history and the decision log."""
