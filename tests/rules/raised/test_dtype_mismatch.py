"""The call that mixed two dtypes is named, with the odd tensor and where it came from."""

from explained import explained
from forked import run_file, write_program


def test_labels_from_numpy(tmp_path):
    program = """
        import numpy as np
        net = nn.Linear(4, 1)
        y = torch.from_numpy(np.random.rand(16, 1))
        pred = net(torch.rand(8, 4))
        loss = F.huber_loss(pred, y[:8]) * torch.tensor(2.0)  # guilty
        loss.backward()
    """
    told = explained(tmp_path, program, "dtype-mismatch")
    assert told.labels[0] == "this keeps NumPy's dtype, float64"
    assert told.help == "make it float32: pass `y[:8].float()`"


def test_whole_numbers_as_labels(tmp_path):
    program = """
        net = nn.Linear(4, 1)
        stars = torch.randint(5, (8,))
        nn.HuberLoss()(net(torch.rand(8, 4)).squeeze(1), stars).backward()  # guilty
    """
    told = explained(tmp_path, program, "dtype-mismatch")
    assert told.headline.startswith("`stars` is int64")


def test_a_prediction_from_autocast_is_cast_up(tmp_path):
    program = """
        net = nn.Linear(4, 1)
        with torch.autocast("cpu"):
            pred = net(torch.rand(8, 4))
        F.huber_loss(pred, torch.rand(8, 1)).backward()  # guilty
    """
    told = explained(tmp_path, program, "dtype-mismatch")
    assert told.help == "make it float32"
    assert told.edits == [["F.huber_loss(pred.float(), torch.rand(8, 1)).backward()"]]


def test_a_prediction_promoted_by_a_constant(tmp_path):
    program = """
        net = nn.Linear(4, 1)
        scale = torch.ones(8, 1, dtype=torch.float64)
        pred = net(torch.rand(8, 4)) * scale
        F.huber_loss(pred, target=torch.rand(8, 1)).backward()  # guilty
    """
    told = explained(tmp_path, program, "dtype-mismatch")
    assert told.headline.startswith("`pred` is float64")
    assert told.finding.events[0].place.source[0].startswith("scale = ")


def test_other_labels_in_a_light_step(tmp_path):
    program = """
        net = nn.Linear(4, 1)
        opt = torch.optim.SGD(net.parameters(), lr=.01)
        for t in range(100):
            y = torch.rand(8, 1, dtype=torch.float64 if t > 90 else torch.float32)
            loss = F.huber_loss(net(torch.rand(8, 4)), y)  # guilty
            opt.zero_grad()
            loss.backward()
            opt.step()
    """
    told = explained(tmp_path, program, "dtype-mismatch")
    assert told.finding.cause.inferred


def test_a_mismatch_that_forward_refuses_is_no_finding(tmp_path):
    outcome = run_file(write_program(tmp_path, "nn.Linear(4, 1)(torch.rand(8, 4).double())"))
    assert (outcome.status, outcome.findings) == (1, [])
