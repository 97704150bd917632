"""One module for each kind of evidence. A rule names the ones it needs, and only those are loaded."""
