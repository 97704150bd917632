"""Prints docs/rules.md."""

import re

from gradsan.rules.catalog import RULES

INTRO = "`gradsan explain RULE` prints the same text. The examples assume `import torch` and `from torch import nn`."


def manual():
    rows = "".join(f"| [`{name}`](#{name}) | {rule.summary} |\n" for name, rule in RULES.items())
    pages = "".join(f"\n## {name}\n\n{re.sub(r'(?m)^## ', '### ', rule.text)}" for name, rule in RULES.items())
    return f"# Rules\n\n{INTRO}\n\n| Rule | Reports that |\n| --- | --- |\n{rows}{pages}"


if __name__ == "__main__":
    print(manual(), end="")
