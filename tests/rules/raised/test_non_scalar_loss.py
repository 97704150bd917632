"""A loss of several values is followed back to the line that left it unreduced."""

from explained import explained


def test_a_module_told_not_to_reduce(tmp_path):
    program = """
        model = nn.Linear(4, 3)
        criterion = nn.CrossEntropyLoss(reduction="none").to("cpu")  # guilty
        def train(model, criterion):
            loss = criterion(model(torch.randn(8, 4)), torch.randint(3, (8,)))
            (loss / 2).backward()
        train(model, criterion)
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert told.edits == [['criterion = nn.CrossEntropyLoss().to("cpu")']]
    assert any(remedy.is_rival for remedy in told.finding.remedies)


def test_a_module_that_another_caller_needs_unreduced_is_left(tmp_path):
    program = """
        model = nn.Linear(4, 3)
        criterion = nn.CrossEntropyLoss(reduction="none")
        def hardest(x, y):
            return criterion(model(x), y).argmax()
        loss = criterion(model(torch.randn(8, 4)), torch.randint(3, (8,)))  # guilty
        loss.backward()
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert told.edits == []


def test_a_term_spread_over_a_reduced_loss_in_a_helper(tmp_path):
    program = """
        class VAE(nn.Module):
            def __init__(self):
                super().__init__()
                self.e, self.d = nn.Linear(4, 4), nn.Linear(2, 4)
            def forward(self, x):
                mu, logvar = self.e(x).chunk(2, 1)
                return self.d(mu), mu, logvar
        def loss_function(out, x, mu, logvar):
            recon = F.mse_loss(out, x, reduction="sum")
            kl = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp(), dim=1)  # guilty
            return recon + 0.1 * kl
        x = torch.randn(8, 4)
        out, mu, logvar = VAE()(x)
        loss = loss_function(out, x, mu, logvar)
        loss.backward()
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert told.headline.startswith("`loss` holds 8 values, of shape [8]")
    assert told.help.startswith("reduce that term")


def test_a_helper_with_other_callers_is_left(tmp_path):
    program = """
        net = nn.Linear(4, 1)
        def errors(x):
            return (net(x) - 1).abs()
        with torch.no_grad():
            worst = errors(torch.rand(8, 4)).max()
        fit = errors(torch.rand(8, 4))  # guilty
        loss = fit + net.weight.square().sum()
        loss.backward()
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert told.help.startswith("reduce that term")


def test_a_model_is_not_blamed_for_its_outputs(tmp_path):
    program = """
        class C(nn.Module):
            def __init__(self):
                super().__init__()
                self.l = nn.Linear(4, 1)
            def forward(self, x):
                return self.l(x).view(-1)
        critic = C()
        score = critic(torch.randn(8, 4))
        loss = -score  # guilty
        loss.backward()
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert told.help.startswith("reduce it")


def test_terms_added_in_a_loop(tmp_path):
    program = """
        net = nn.Linear(4, 3)
        loss = 0
        for t in range(4):
            d = torch.distributions.Categorical(logits=net(torch.rand(8, 4)))
            term = -d.log_prob(d.sample()) * torch.rand(8)  # guilty
            loss += term
        loss = loss + 0.01 * sum(p.norm() for p in net.parameters())
        torch.autograd.backward(loss)
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert "this adds the other terms to each of them" in told.labels


def test_weights_on_a_loss_that_is_reduced_already(tmp_path):
    program = """
        net = nn.Linear(4, 3)
        base = F.cross_entropy(net(torch.rand(8, 4)), torch.randint(3, (8,)))
        loss = base * torch.rand(8)  # guilty
        loss.backward()
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert told.finding.notes[0].startswith("`base` is a single value already")


def test_a_derivative_by_the_inputs_gets_a_gradient_of_ones(tmp_path):
    program = """
        net = nn.Linear(1, 1)
        x = torch.rand(8, 1, requires_grad=True)
        u = net(x)
        du = torch.autograd.grad(u, x, create_graph=True)[0]  # guilty
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert "grad_outputs=u.new_ones(u.shape)" in told.edits[0][0]


def test_a_gradient_by_the_parameters_gets_a_reduced_loss(tmp_path):
    program = """
        net = nn.Linear(1, 1)
        loss = (net(torch.rand(8, 1)) - 1) ** 2  # guilty
        torch.autograd.grad(loss, list(net.parameters()))
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert "of shape [8, 1]" in told.headline


def test_a_larger_batch_in_a_light_step(tmp_path):
    program = """
        net = nn.Linear(4, 1)
        opt = torch.optim.SGD(net.parameters(), lr=.01)
        for t in range(100):
            loss = net(torch.rand(1 if t < 90 else 3, 4)).square()  # guilty
            opt.zero_grad()
            loss.backward()
            opt.step()
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert told.finding.cause.inferred


def test_a_scaled_loss_is_followed_through_its_scaler(tmp_path):
    program = """
        net, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        loss = F.l1_loss(net(torch.rand(8, 4)), torch.rand(8, 1), reduction="none")  # guilty
        scaler.scale(loss).backward()
    """
    told = explained(tmp_path, program, "non-scalar-loss")
    assert told.edits == [["loss = F.l1_loss(net(torch.rand(8, 4)), torch.rand(8, 1))"]]


def test_a_sum_of_reduced_terms_that_starts_as_a_vector(tmp_path):
    program = """
        net = nn.Linear(4, 3)
        loss = torch.zeros(8)  # guilty
        for _ in range(3):
            loss += net(torch.rand(8, 4)).square().mean()
        loss.backward()
    """
    assert explained(tmp_path, program, "non-scalar-loss").help == "start the sum from a single 0"
