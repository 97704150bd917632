"""The tie to a freed graph is named, and the help cuts no gradient that is wanted."""

from explained import explained


def test_a_detach_goes_to_the_call_that_only_the_first_loss_makes(tmp_path):
    program = """
        G, D = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), nn.Linear(2, 1)
        og, od = torch.optim.SGD(G.parameters(), lr=.1), torch.optim.SGD(D.parameters(), lr=.1)
        def adv(x, real):
            logit = D(x)
            return F.softplus(-logit if real else logit).mean()
        def d_step(real, fake):
            od.zero_grad()
            (adv(real, True) + adv(fake, False)).backward()  # guilty
            od.step()
        def g_step(fake):
            og.zero_grad()
            adv(fake, True).backward()
            og.step()
        for i in range(3):
            samples = G(torch.randn(4, 3))
            d_step(torch.randn(4, 2), samples)
            g_step(samples)
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits[0] == ["d_step(torch.randn(4, 2), samples.detach())"]


def test_a_detach_picks_the_shared_argument_of_a_discriminator(tmp_path):
    program = """
        class Disc(nn.Module):
            def __init__(self):
                super().__init__()
                self.l = nn.Linear(5, 1)
            def forward(self, cond, img):
                return self.l(torch.cat([cond, img], 1))
        class Gen(nn.Module):
            def __init__(self):
                super().__init__()
                self.l = nn.Linear(3, 2)
            def forward(self, z):
                out = self.l(z).tanh()
                return out
        G, D = Gen(), Disc()
        og, od = torch.optim.SGD(G.parameters(), lr=.1), torch.optim.SGD(D.parameters(), lr=.1)
        for i in range(3):
            c = torch.randn(4, 3)
            fake = G(c)
            od.zero_grad()
            (D(c, fake).mean() - D(c, torch.randn(4, 2)).mean()).backward()  # guilty
            od.step()
            og.zero_grad()
            (-D(c, fake).mean()).backward()
            og.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert "D(c, fake.detach())" in told.edits[0][0]


def test_a_detach_reaches_an_attribute_inside_a_literal(tmp_path):
    program = """
        class Model:
            def __init__(self):
                self.G, self.D = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), nn.Linear(5, 1)
                self.og = torch.optim.SGD(self.G.parameters(), lr=.1)
                self.od = torch.optim.SGD(self.D.parameters(), lr=.1)
            def forward(self):
                self.fake = self.G(self.a)
            def backward_D(self):
                pair = torch.cat((self.a, self.fake), 1)
                self.D(pair).mean().backward()  # guilty
            def backward_G(self):
                (-self.D(torch.cat((self.a, self.fake), 1)).mean()).backward()
            def step(self, a):
                self.a = a
                self.forward()
                self.od.zero_grad(); self.backward_D(); self.od.step()
                self.og.zero_grad(); self.backward_G(); self.og.step()
        Model().step(torch.randn(4, 3))
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits[0] == ["pair = torch.cat((self.a, self.fake.detach()), 1)"]


def test_a_generator_that_was_trained_first_is_not_cut_off(tmp_path):
    program = """
        G, D = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), nn.Linear(2, 1)
        og, od = torch.optim.SGD(G.parameters(), lr=.1), torch.optim.SGD(D.parameters(), lr=.1)
        for i in range(3):
            fake = G(torch.randn(4, 3))  # guilty
            og.zero_grad()
            (-D(fake).mean()).backward()
            og.step()
            od.zero_grad()
            (D(fake).mean() - D(torch.randn(4, 2)).mean()).backward()
            od.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits == [["(D(fake.detach()).mean() - D(torch.randn(4, 2)).mean()).backward()"]]


def test_losses_with_a_clearing_between_them_are_not_added_up(tmp_path):
    program = """
        G, D = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), nn.Linear(2, 1)
        og, od = torch.optim.SGD(G.parameters(), lr=.1), torch.optim.SGD(D.parameters(), lr=.1)
        fake = G(torch.randn(4, 3))
        od.zero_grad()
        D(fake).mean().backward()  # guilty
        og.zero_grad()
        (-D(fake).mean()).backward()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert "add the losses" not in told.help
    assert told.edits[0] == ["D(fake.detach()).mean().backward()"]


def test_a_list_of_tensors_is_not_detached_as_one(tmp_path):
    program = """
        class Gen(nn.Module):
            def __init__(self):
                super().__init__()
                self.l = nn.Linear(3, 2)
            def forward(self, z):
                out = self.l(z).tanh()
                return [out, out * 2]
        def judge(xs):
            return sum(D(x).mean() for x in xs)
        G, D = Gen(), nn.Linear(2, 1)
        od = torch.optim.SGD(D.parameters(), lr=.1)
        fakes = G(torch.randn(4, 3))
        judge(fakes).backward()  # guilty
        od.step()
        (-judge(fakes)).backward()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert "detach it there" in told.help
    assert not any("detach" in line for edit in told.edits for line in edit)


def test_the_state_is_blamed_and_not_the_embedding_beside_it(tmp_path):
    program = """
        class LM(nn.Module):
            def __init__(self):
                super().__init__()
                self.emb, self.rnn, self.out = nn.Embedding(9, 4), nn.GRU(4, 4), nn.Linear(4, 9)
            def forward(self, x, h):
                e = self.emb(x)
                o, h = self.rnn(e, h)
                return self.out(o), h
        def train():
            m = LM()
            opt = torch.optim.SGD(m.parameters(), lr=.1)
            hidden = None
            for x in torch.randint(9, (5, 6, 2)):
                y, hidden = m(x, hidden)  # guilty
                opt.zero_grad()
                y.square().mean().backward()
                opt.step()
        train()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits[0] == ["hidden = hidden.detach()"]


def test_a_pair_of_states_on_the_module_is_detached_before_its_use(tmp_path):
    program = """
        class LM(nn.Module):
            def __init__(self):
                super().__init__()
                self.emb, self.rnn, self.out = nn.Embedding(9, 4), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 9)
                self.hidden = None
            def forward(self, x):
                e = self.emb(x)
                o, self.hidden = self.rnn(e, self.hidden)  # guilty
                return self.out(o)
        m = LM()
        opt = torch.optim.SGD(m.parameters(), lr=.1)
        for x in torch.randint(9, (5, 6, 2)):
            y = m(x)
            opt.zero_grad()
            y.square().mean().backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits[0][-1] == "self.hidden = tuple(t.detach() for t in self.hidden)"


def test_a_state_that_the_layer_reshapes_is_still_found(tmp_path):
    program = """
        rnn = nn.LSTM(4, 4)
        opt = torch.optim.SGD(rnn.parameters(), lr=.1)
        state = None
        for x in torch.randn(5, 6, 4):
            y, state = rnn(x, state)  # guilty
            opt.zero_grad()
            y.square().mean().backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits[0] == ["state = tuple(t.detach() for t in state)"]


def test_both_unpacked_states_are_detached(tmp_path):
    program = """
        rnn, emb = nn.LSTM(4, 4), nn.Embedding(9, 4)
        opt = torch.optim.SGD(rnn.parameters(), lr=.1)
        h, c = torch.zeros(1, 2, 4), torch.zeros(1, 2, 4)
        for x in torch.randint(9, (5, 6, 2)):
            y, (h, c) = rnn(emb(x), (h, c))  # guilty
            opt.zero_grad()
            y.square().mean().backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits[0] == ["(h, c) = tuple(t.detach() for t in (h, c))"]


def test_both_stored_states_are_detached(tmp_path):
    program = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell, self.state = nn.LSTMCell(4, 4), None
            def forward(self, x):
                h, c = self.cell(x, self.state)
                self.state = (h, c)  # guilty
                return h
        m = Net()
        opt = torch.optim.SGD(m.parameters(), lr=.1)
        for x in torch.randn(5, 6, 4):
            opt.zero_grad()
            m(x).square().mean().backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits == [["self.state = (h.detach(), c.detach())"]]


def test_a_state_that_the_loss_is_computed_from_keeps_its_graph_in_its_step(tmp_path):
    program = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.l, self.v = nn.Linear(4, 4), torch.zeros(6, 4)
            def forward(self, x):
                self.v = torch.tanh(self.l(x) + self.v)  # guilty
                return self.v
        m = Net()
        opt = torch.optim.SGD(m.parameters(), lr=.1)
        for x in torch.randn(5, 6, 4):
            opt.zero_grad()
            m(x).square().mean().backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits == [["self.v = self.v.detach()"]]


def test_states_in_a_list_are_followed_out_of_forward(tmp_path):
    program = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.emb = nn.Embedding(9, 4)
                self.cells = nn.ModuleList(nn.LSTM(4, 4) for _ in range(2))
            def forward(self, x, states):
                x, new = self.emb(x), []
                for cell, s in zip(self.cells, states):
                    x, s = cell(x, s)
                    new.append(s)
                return x, new
        m = Net()
        opt = torch.optim.SGD(m.parameters(), lr=.1)
        hidden = [None, None]
        for x in torch.randint(9, (5, 6, 2)):
            y, hidden = m(x, hidden)  # guilty
            opt.zero_grad()
            y.square().mean().backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert (told.help, told.edits) == ("detach each tensor in `hidden` once a step, after backward", [])


def test_a_dataset_made_by_a_helper_is_detached_at_its_layer(tmp_path):
    program = """
        from torch.utils.data import DataLoader, TensorDataset
        enc, head = nn.Linear(5, 4), nn.Linear(4, 1)
        def prepare(raw):
            return TensorDataset(enc(raw), raw[:, :1])  # guilty
        loader = DataLoader(prepare(torch.randn(32, 5)), batch_size=8)
        opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in loader:
            opt.zero_grad()
            F.mse_loss(head(x), y).backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits[0] == ["return TensorDataset(enc(raw).detach(), raw[:, :1])"]


def test_a_label_beside_a_feature_is_not_detached(tmp_path):
    program = """
        enc, head = nn.Linear(5, 4), nn.Linear(4, 1)
        batches = [(enc(raw).relu(), 1.0) for raw in torch.randn(2, 8, 5)]  # guilty
        opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for epoch in range(2):
            for x, y in batches:
                opt.zero_grad()
                (head(x) - y).square().mean().backward()
                opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert "(enc(raw).relu().detach(), 1.0)" in told.edits[0][0]


def test_a_dataset_made_by_a_trained_layer_is_computed_again(tmp_path):
    program = """
        from torch.utils.data import DataLoader, TensorDataset
        model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 1))
        loader = DataLoader(TensorDataset(model[0](torch.randn(32, 5)), torch.randn(32, 1)), batch_size=8)  # guilty
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in loader:
            opt.zero_grad()
            F.mse_loss(model[1](x), y).backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.help == "compute it again in each step, from the current parameters"


def test_a_running_loss_is_reset(tmp_path):
    program = """
        model = nn.Linear(5, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        def train():
            total = 0
            for i, x in enumerate(torch.randn(12, 8, 5)):
                loss = model(x).square().mean()
                total = total + loss  # guilty
                if i % 4 == 3:
                    opt.zero_grad()
                    (total / 4).backward()
                    opt.step()
        train()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits == [["total = 0"]]


def test_a_running_penalty_on_a_module_is_reset(tmp_path):
    program = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
                self.kl = 0
            def forward(self, x):
                for layer in self.layers:
                    x = layer(x).tanh()
                    self.kl += x.square().mean()  # guilty
                return x
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(12, 8, 5):
            loss = model(x).mean() + 0.1 * model.kl
            opt.zero_grad()
            loss.backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert "start it from 0" in told.help


def test_a_running_loss_in_a_dict_leaves_the_dict(tmp_path):
    program = """
        model = nn.Linear(5, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        sums = {"fit": 0}
        for epoch in range(3):
            for x in torch.randn(4, 8, 5):
                sums["fit"] += model(x).square().mean()  # guilty
            loss = sums["fit"] / 4
            opt.zero_grad()
            loss.backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.help.startswith("`sums['fit']` still holds")
    assert told.edits == []


def test_a_moving_average_is_detached_and_not_reset(tmp_path):
    program = """
        model = nn.Linear(5, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        mean = 0
        for x in torch.randn(12, 8, 5):
            out = model(x).tanh()
            mean = 0.9 * mean + 0.1 * out.mean()  # guilty
            loss = (out - mean).square().mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
    """
    told = explained(tmp_path, program, "graph-freed")
    assert told.edits[0] == ["mean = mean.detach()"]
