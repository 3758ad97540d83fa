"""Logistic regression and support vector machines, which share one optimizer."""
