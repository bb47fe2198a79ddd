"""Scoring a file of any size: sources of records, results in order, and a run that can be resumed."""
