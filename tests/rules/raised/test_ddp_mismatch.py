"""DistributedDataParallel's numbers are turned into the right parameters, and the reason they got no gradient."""

from explained import explained


def test_a_layer_frozen_after_wrapping_is_named(tmp_path):
    program = """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
        model = nn.parallel.DistributedDataParallel(net)
        net[0].requires_grad_(False)  # guilty
        for step in range(2):
            model(torch.randn(3, 2)).sum().backward()
    """
    told = explained(tmp_path, program, "ddp-mismatch")
    assert told.headline.endswith("for `net.0.weight` and `net.0.bias`")
    assert told.help.startswith("freeze them before wrapping")


def test_a_layer_thawed_after_wrapping_shifts_no_number(tmp_path):
    program = """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
        net[1].spare = nn.Linear(2, 2)  # guilty
        net[0].requires_grad_(False)
        model = nn.parallel.DistributedDataParallel(net)
        net[0].requires_grad_(True)
        for step in range(2):
            model(torch.randn(3, 2)).sum().backward()
    """
    told = explained(tmp_path, program, "ddp-mismatch")
    assert told.headline.endswith("for `net.1.spare.weight` and `net.1.spare.bias`")


def test_layers_skipped_at_random_are_not_to_be_removed(tmp_path):
    program = """
        import random, torch.distributed as dist
        random.seed(1)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
                self.head = nn.Linear(4, 1)
            def forward(self, x):
                for layer in self.layers:
                    if self.training and random.random() < 0.1:  # guilty
                        continue
                    x = x + layer(x)
                return self.head(x)
        model = nn.parallel.DistributedDataParallel(Net())
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(20):
            opt.zero_grad()
            model(torch.randn(3, 4)).square().mean().backward()
            opt.step()
    """
    told = explained(tmp_path, program, "ddp-mismatch")
    assert "this skips them in some steps" in told.labels
    assert "remove" not in told.help
    assert "find_unused_parameters=True" in told.edits[0][0]
