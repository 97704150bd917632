"""The story of a cut fits the parameters behind it."""

import pytest
from forked import marked_lines, run_file, write_program

PROGRAM = """
    encoder, head = nn.Linear(4, 4, bias={bias}), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    for step in range(20):
        h = encoder(torch.randn(8, 4)).detach()  # guilty
        optimizer.zero_grad()
        head(h).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("bias", "pronoun"), [(False, "it"), (True, "them")])
def test_one_parameter_is_not_spoken_of_as_several(tmp_path, bias, pronoun):
    path = write_program(tmp_path, PROGRAM.format(bias=bias))
    [finding] = run_file(path).alarms
    assert (finding.rule, [finding.cause.line]) == ("gradient-cut", marked_lines(path))
    assert f"the optimizer is meant to train {pronoun}'" in repr(finding.events)
    assert f"call `requires_grad_(False)` on {pronoun}'" in repr(finding.remedies)


PARTIAL = """
    body, head, side = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters(), *side.parameters()], lr=0.01)
    for step in range(5):
        h = body(torch.randn(8, 4))
        out = {}
        optimizer.zero_grad()
        (out.square().mean() + side(h).square().mean()).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("expression", "is_noted"),
    [
        ("head(h.detach())", True),
        ("head(h.detach()) - 1", True),
        ("head(h.detach()) + h", True),
        ("head(h + (h.round() - h).detach())", False),
        ("head(h + ((h * 4).round().clamp(-8, 7) / 4 - h).detach())", False),
        ("head(torch.add(h, torch.sub(h.sign(), h).detach()))", False),
    ],
)
def test_a_straight_through_estimator_is_known_by_its_data_flow(tmp_path, expression, is_noted):
    findings = run_file(write_program(tmp_path, PARTIAL.format(expression))).findings
    assert [(finding.rule, finding.severity) for finding in findings] == [("gradient-cut", "note")] * is_noted


def test_a_comment_changes_no_repair(tmp_path):
    program = PROGRAM.format(bias=True)
    plain, commented = (
        run_file(write_program(tmp_path, text)).alarms[0].remedies
        for text in (program, program.replace("# guilty", "# no numpy here, nor np.anything"))
    )
    assert any(remedy.changes for remedy in commented)
    assert [remedy.message for remedy in commented] == [remedy.message for remedy in plain]


POLICY = """
    policy, critic = nn.Linear(3, 2), nn.Linear(4, 1)
    critic.requires_grad_({is_critic_live})
    actor_optimizer, critic_optimizer = (torch.optim.SGD(net.parameters(), lr=0.01) for net in (policy, critic))
    for step in range(8):
        state = torch.randn(8, 3)
        mean, log_width = policy(state).chunk(2, 1)
        normal = torch.distributions.Normal(mean, log_width.exp())
        drawn = normal.{draw}()  # guilty
        action = drawn.tanh()
        log_p = normal.log_prob(drawn) - (1.001 - action.square()).log()
        q = critic(torch.cat([state, action], 1))
        actor_optimizer.zero_grad()
        critic_optimizer.zero_grad()
        ({loss}).backward()
        actor_optimizer.step()
        {more}
        critic_optimizer.zero_grad()
        critic(torch.randn(8, 4, requires_grad=True)).square().mean().backward()
        critic_optimizer.step()
"""


def policy(tmp_path, loss, draw="sample", is_critic_live=True, more=""):
    return write_program(tmp_path, POLICY.format(loss=loss, draw=draw, is_critic_live=is_critic_live, more=more))


@pytest.mark.parametrize("is_critic_live", [True, False])
@pytest.mark.parametrize(
    "loss", ["(0.2 * log_p - q).mean()", "-q.mean() + 0.2 * log_p.mean()", "(0.2 * log_p - action.cos()).mean()"]
)
def test_a_sample_that_a_critic_judges_needs_a_graph(tmp_path, loss, is_critic_live):
    path = policy(tmp_path, loss, is_critic_live=is_critic_live)
    [finding] = run_file(path).alarms
    assert (finding.rule, [finding.cause.line]) == ("gradient-cut", marked_lines(path))
    assert finding.remedies[0].options["new"] == "rsample"


@pytest.mark.parametrize(
    "program",
    [
        {"loss": "(0.2 * log_p - q).mean()", "draw": "rsample"},
        {"loss": "-(log_p * q.detach()).mean()"},
        {"loss": "-log_p[q > q.median()].mean()"},
        {"loss": "-log_p.mean()"},
        {"loss": "(mean - drawn).mean()"},
        {"loss": "-(log_p * q.detach() + q).mean()"},
        {"loss": "(mean.square() + (q - 1).square()).mean()", "more": "critic_optimizer.step()"},
    ],
)
def test_a_sample_that_needs_no_graph_is_left_alone(tmp_path, program):
    assert run_file(policy(tmp_path, **program)).alarms == []


@pytest.mark.parametrize(
    ("term", "is_fault"),
    [
        ("(w == w).float().log().sum()", False),
        ("torch.where(w.abs() < 9, 0.0, -torch.inf).sum()", False),
        ("torch.distributions.Uniform(-9.0, 9.0).log_prob(w).sum()", False),
        ("torch.distributions.Normal(w, 1.0).entropy().sum()", False),
        ("(w.abs() > 0.1).float().sum()", True),
        ("torch.where(w.gt(0), 1.0, 0.0).sum()", True),
    ],
)
def test_a_constant_of_a_distribution_is_no_dead_term(tmp_path, term, is_fault):
    program = f"""
        w = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.01)
        for step in range(6):
            optimizer.zero_grad()
            (w.square().sum() + {term}).backward()
            optimizer.step()
    """
    assert [finding.rule for finding in run_file(write_program(tmp_path, program)).alarms] == [
        "gradient-cut"
    ] * is_fault
