"""Taking part in training rounds: validating the plan, joining, training and submitting."""
