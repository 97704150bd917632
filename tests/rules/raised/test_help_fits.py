"""Help fits the operation, the callee, and the other callers of the code that it edits."""

from explained import explained


def test_a_gather_gets_the_differentiable_collective(tmp_path):
    program = """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        enc = nn.Linear(4, 4)
        def gather(t):
            out = [torch.zeros_like(t) for _ in range(dist.get_world_size())]
            dist.all_gather(out, t)  # guilty
            return torch.cat(out)
        z = gather(enc(torch.randn(3, 4)))
        F.cross_entropy(z @ z.T, torch.arange(3)).backward()
    """
    told = explained(tmp_path, program, "no-graph")
    assert "torch.distributed.nn.functional.all_gather" in told.help
    assert "softmax" not in told.help


def test_a_cast_to_integers_gets_no_softmax(tmp_path):
    program = """
        enc = nn.Linear(4, 4)
        enc(torch.randn(3, 4)).long().float().sum().backward()  # guilty
    """
    told = explained(tmp_path, program, "no-graph")
    assert told.help.startswith("only floating-point tensors")


def test_a_discrete_sample_gets_no_rsample(tmp_path):
    program = """
        p = nn.Linear(2, 2)(torch.randn(3, 2)).sigmoid()
        torch.distributions.Bernoulli(p).sample().sum().backward()  # guilty
    """
    told = explained(tmp_path, program, "no-graph")
    assert told.help.startswith("a discrete sample")
    assert told.edits == []


def test_no_grad_stays_on_a_function_that_also_makes_targets(tmp_path):
    program = """
        model = nn.Linear(4, 1)
        @torch.no_grad()  # guilty
        def predict(x):
            return model(x)
        x = torch.randn(3, 4)
        target = predict(x + 1)
        (predict(x) - target).square().mean().backward()
    """
    told = explained(tmp_path, program, "no-graph")
    assert "`predict` is also reached from line 10" in told.help
    assert told.edits == []


def test_a_detach_stays_in_a_forward_that_another_loss_needs_it_in(tmp_path):
    program = """
        class Disc(nn.Module):
            def __init__(self):
                super().__init__()
                self.l = nn.Linear(2, 1)
            def forward(self, x):
                return self.l(x.detach())  # guilty
        G, D = nn.Linear(3, 2), Disc()
        fake = G(torch.randn(4, 3))
        D(fake).mean().backward()
        D.requires_grad_(False)
        (-D(fake).mean()).backward()
    """
    told = explained(tmp_path, program, "no-graph")
    assert "`Disc.forward` is also reached from" in told.help
    assert told.edits == []


def test_a_trainer_is_not_given_the_keyword_of_checkpoint(tmp_path):
    program = """
        from torch.utils.checkpoint import checkpoint
        class Trainer:
            pass
        import types, sys
        src = '''
        from torch.utils.checkpoint import checkpoint
        class Trainer:
            def __init__(self, m): self.m = m
            def train(self, x):
                checkpoint(self.m, x, use_reentrant=True).sum().backward()
        '''
        lib = types.ModuleType("lib"); exec(compile(src, "/x/site-packages/lib.py", "exec"), vars(lib))
        lib.Trainer(nn.Linear(2, 2)).train(torch.randn(2, 2))  # guilty
    """
    told = explained(tmp_path, program, "checkpoint-mismatch")
    assert "non-reentrant" in told.help
    assert told.edits == []


def test_a_leaf_is_made_outside_a_shared_helper(tmp_path):
    program = """
        def put(t):
            return t.to(torch.float64)  # guilty
        net = nn.Linear(4, 1).double()
        out = put(nn.Linear(4, 4)(torch.rand(2, 4)))
        z = put(torch.randn(2, 4, requires_grad=True))
        torch.optim.SGD([z], lr=.1)
    """
    told = explained(tmp_path, program, "non-leaf")
    assert told.edits == [["z = put(torch.randn(2, 4, requires_grad=True)).detach().requires_grad_()"]]


def test_a_result_is_detached_outside_forward(tmp_path):
    program = """
        class C(nn.Module):
            def __init__(self):
                super().__init__()
                self.l = nn.Linear(4, 1)
            def forward(self, x):
                return self.l(x)  # guilty
        target = C()(torch.randn(8, 4))
        target.requires_grad = False
    """
    told = explained(tmp_path, program, "non-leaf")
    assert told.edits == [["target = C()(torch.randn(8, 4)).detach()"]]


def test_grad_goes_off_outside_a_helper_that_also_writes_to_activations(tmp_path):
    program = """
        def limit(t):
            t.clamp_(-1, 1)  # guilty
        lin = nn.Linear(2, 2)
        h = lin(torch.randn(3, 2))
        limit(h)
        h.sum().backward()
        limit(lin.weight)
    """
    told = explained(tmp_path, program, "leaf-modified")
    assert told.edits[0] == ["with torch.no_grad():", "limit(lin.weight)"]


def test_grad_stays_on_for_a_write_whose_result_is_used(tmp_path):
    program = """
        x = torch.randn(3, requires_grad=True)
        h = F.relu(x, inplace=True)  # guilty
    """
    told = explained(tmp_path, program, "leaf-modified")
    assert told.edits[0] == ["h = F.relu(x)"]
    assert "grad off" not in told.help


def test_a_copy_for_one_of_two_savers_is_not_advised(tmp_path):
    program = """
        g, a, r = (torch.randn(4, requires_grad=True) for _ in range(3))
        t = g.sigmoid()
        b = a + t * r
        t.clamp_(max=0.45)  # guilty
        (b.sum() + t.sum()).backward()
    """
    told = explained(tmp_path, program, "saved-tensor-modified")
    assert "`mul` saves it too" in told.labels
    assert {remedy.edit for remedy in told.finding.remedies}.isdisjoint({"clone-result", "clone-operand"})


def test_a_hidden_write_counts_every_saver(tmp_path):
    program = """
        g, a, r = (torch.randn(4, requires_grad=True) for _ in range(3))
        t = g.sigmoid()
        b = a + t * r
        t.data.clamp_(max=0.45)  # guilty
        (b.sum() + t.sum()).backward()
    """
    told = explained(tmp_path, program, "hidden-write")
    assert told.finding.notes == ["the wrong gradient reaches `g` and `r`"]
    assert {remedy.edit for remedy in told.finding.remedies}.isdisjoint({"clone-result", "clone-operand"})
