import random

import pytest

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("role", ["saving", "writing"])
def test_a_seeded_sample_of_operators(role):
    # Imported here, because loading the samples takes seconds.
    import sweep

    ops = sweep.differentiable_ops() if role == "saving" else sweep.writing_ops()
    outcomes = sweep.victim_outcomes if role == "saving" else sweep.writer_outcomes
    seen = {(op.name, outcome) for op in random.Random(0).sample(ops, 15) for outcome in outcomes(op)}
    assert {entry for entry in seen if entry[1] not in {"named", "quiet", "unusable"}} == set()
    assert any(outcome == "named" for _, outcome in seen)
