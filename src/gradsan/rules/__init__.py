"""One file a rule: its explanation, its check and its suggested edits."""
