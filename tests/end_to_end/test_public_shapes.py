"""Faults in the shapes that public training programs have, each with its line and help that is safe to follow."""

import pytest
from forked import marked_lines, run_file, write_program

GAN = """
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    first = torch.optim.SGD(critic.parameters(), lr=0.01)
    second = torch.optim.SGD({held}.parameters(), lr=0.01){held_mark}
    for step in range(12):
        maker.zero_grad()
        for _ in range(3):
            critic.zero_grad()
            (critic({fake}) - critic(torch.randn(8, 2))).tanh().mean().backward()
            first.step()
        fake = {again}
        critic(fake).mean().backward(){pass_mark}
        second.step()
"""
GUILTY, FAKE = "  # guilty", "maker(torch.randn(8, 2))"


def gan(**parts):
    usual = {"held": "maker", "fake": f"{FAKE}.detach()", "again": FAKE, "held_mark": "", "pass_mark": ""}
    return GAN.format(**usual | parts)


# The rule, the program, and what the first help says.
FAULTS = {
    "the generator's own pass is cut": ("gradient-cut", gan(again=f"torch.tensor({FAKE}){GUILTY}"), "keep the graph"),
    "both optimizers hold the critic": ("not-optimized", gan(held="critic", held_mark=GUILTY), "one of the two"),
    "the critic's loss reaches the generator": ("stale-gradient", gan(fake=FAKE, pass_mark=GUILTY), "clear them"),
    "a plain list under an update by hand": (
        "not-optimized",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(2, 2)
                self.rest = [nn.Linear(2, 2) for _ in range(2)]  # guilty
        net = Net()
        for step in range(12):
            net.zero_grad()
            net.rest[1](net.rest[0](net.first(torch.randn(4, 2)))).square().mean().backward()
            with torch.no_grad():
                for p in net.parameters():
                    p -= 0.01 * p.grad
        """,
        "ModuleList",
    ),
    "a weight that starts empty": (
        "not-optimized",
        """
        body = nn.Linear(2, 2)
        weight = nn.Parameter(torch.Tensor(2, 2))  # guilty
        nn.init.uniform_(weight)
        optimizer = torch.optim.SGD(body.parameters(), lr=0.01)
        for step in range(12):
            optimizer.zero_grad()
            (body(torch.randn(4, 2)) @ weight).square().mean().backward()
            optimizer.step()
        """,
        "pass them to the optimizer",
    ),
    "a network beside a plain tensor": (
        "not-optimized",
        """
        prior = torch.zeros(2, requires_grad=True)
        predictor = nn.Linear(2, 2)  # guilty
        optimizer = torch.optim.SGD([prior], lr=0.01)
        for step in range(12):
            optimizer.zero_grad()
            (predictor(torch.randn(4, 2)) - prior).square().mean().backward()
            optimizer.step()
        """,
        "pass them to the optimizer",
    ),
    "training goes on with a copy": (
        "not-optimized",
        """
        import copy
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(80):
            optimizer.zero_grad()
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
            if step == 60:
                model = copy.deepcopy(model)  # guilty
        """,
        "load_state_dict",
    ),
    "a moved model is left frozen": (
        "no-graph",
        """
        model, actor = nn.Linear(2, 1).to("cpu"), nn.Linear(2, 1)
        optimizer, other = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, actor))
        for step in range(2):
            with torch.no_grad():
                target = actor(torch.randn(4, 2))
            F.mse_loss(model(torch.randn(4, 2)), target).backward()
            optimizer.step()
            model.requires_grad_(False)  # guilty
        """,
        "requires_grad_(True)",
    ),
    "a helper switches grad off for good": (
        "no-graph",
        """
        model = nn.Linear(2, 1)
        def evaluate():
            torch.set_grad_enabled(False)  # guilty
            return model(torch.ones(2))
        evaluate()
        model(torch.randn(4, 2)).square().mean().backward()
        """,
        "with torch.no_grad()",
    ),
    "a late copy of a model that holds a result": (
        "non-leaf",
        """
        import copy
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(70):
            optimizer.zero_grad()
            model.context = model(torch.randn(4, 2))  # guilty
            model.context.square().mean().backward()
            optimizer.step()
        copy.deepcopy(model)
        """,
        "replace `model.context` by",
    ),
    "carried state meets an updated weight first": (
        "graph-freed",
        """
        layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
        memory = torch.zeros(4, 2)
        for step in range(3):
            h = layers[0](memory + 1).tanh()
            memory = layers[1](h)  # guilty
            optimizer.zero_grad()
            h.mean().backward()
            optimizer.step()
        """,
        "without its graph",
    ),
    "a running average beside long validations": (
        "graph-leak",
        """
        model = nn.Linear(2, 1)
        optimizer, average, x = torch.optim.SGD(model.parameters(), lr=0.01), 0, torch.ones(2)
        for step in range(40):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 2)).square().mean()
            loss.backward()
            optimizer.step()
            average = 0.9 * average + 0.1 * loss  # guilty
            for _ in range({12: 20_000, 25: 80_000}.get(step, 0)):
                x.neg()
        """,
        "without its graph",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_line_is_named_and_the_help_fits(tmp_path, name):
    rule, program, advice = FAULTS[name]
    path = write_program(tmp_path, program)
    alarms = run_file(path).alarms
    assert [(finding.rule, finding.cause.line) for finding in alarms] == [(rule, *marked_lines(path))]
    assert advice in alarms[0].remedies[0].message


def test_the_gan_itself_is_left_alone(tmp_path):
    assert run_file(write_program(tmp_path, gan())).findings == []


def test_a_freeze_that_begins_late_gets_a_note(tmp_path):
    program = """
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(90):
            optimizer.zero_grad()
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
            if step == 60:
                model.requires_grad_(False)  # guilty
                model[1].requires_grad_(True)
    """
    path = write_program(tmp_path, program)
    assert [(f.severity, f.cause.line) for f in run_file(path).findings] == [("note", *marked_lines(path))]


@pytest.mark.parametrize("freeze", ["p.requires_grad = {}", "p.requires_grad_({})"])
@pytest.mark.parametrize("steps", [100, 203])
def test_a_critic_that_is_frozen_only_for_the_actors_loss_gets_none(tmp_path, freeze, steps):
    program = f"""
        def main():
            actor, critic = nn.Linear(3, 3), nn.Linear(3, 1)
            for_actor, for_critic = (torch.optim.Adam(each.parameters()) for each in (actor, critic))
            for _ in range({steps}):
                x = torch.randn(8, 3)
                for_critic.zero_grad(); critic(x).square().mean().backward(); for_critic.step()
                for p in critic.parameters(): {freeze.format(False)}
                for_actor.zero_grad(); critic(actor(x)).mean().backward(); for_actor.step()
                for p in critic.parameters(): {freeze.format(True)}
        main()
    """
    assert run_file(write_program(tmp_path, program)).findings == []
