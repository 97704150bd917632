"""A headline uses the user's name for a tensor, and never the name of another."""

from explained import explained


def test_a_name_is_followed_out_of_a_helper(tmp_path):
    program = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a = nn.Linear(4, 4)
                self.drop = nn.Dropout(0.1, inplace=True)  # guilty
            def forward(self, x):
                gate = self.gate(x)
                return self.drop(gate)
            def gate(self, x):
                return self.a(x).sigmoid()
        Net()(torch.randn(3, 4)).sum().backward()
    """
    told = explained(tmp_path, program, "saved-tensor-modified")
    assert told.headline.startswith("`gate` is overwritten")


def test_a_tensor_inside_a_container_is_not_named_after_its_output(tmp_path):
    program = """
        model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True), nn.Linear(4, 1))  # guilty
        out = model(torch.randn(2, 4))
        out.sum().backward()
    """
    told = explained(tmp_path, program, "saved-tensor-modified")
    assert told.headline.startswith("the result of `sigmoid` is overwritten")


def test_a_table_registered_in_inference_mode_goes_by_its_buffer(tmp_path):
    program = """
        class Rotary(nn.Module):
            def __init__(self):
                super().__init__()
                self.lin = nn.Linear(4, 4)
                self.build(4)
            def build(self, n):
                t = torch.arange(n).float()[:, None].expand(-1, 4)
                self.register_buffer("cos", t.cos(), persistent=False)  # guilty
            def forward(self, x):
                if len(x) > len(self.cos):
                    self.build(len(x))
                return self.lin(x) * self.cos[: len(x)].to(x.dtype)
        model = Rotary()
        with torch.inference_mode():
            model(torch.randn(9, 4))
        model(torch.randn(4, 4)).sum().backward()
    """
    told = explained(tmp_path, program, "inference-tensor")
    assert told.headline.startswith("`self.cos` is made in inference mode")


def test_a_table_grown_in_a_light_step_goes_by_its_attribute(tmp_path):
    program = """
        class Rotary(nn.Module):
            def __init__(self):
                super().__init__()
                self.lin = nn.Linear(4, 4)
                self.table = torch.ones(4, 4)
            def grow(self, n):
                extra = torch.arange(len(self.table), n).float()[:, None].expand(-1, 4).cos()
                self.table = torch.cat([self.table, extra])  # guilty
            def forward(self, x):
                if len(x) > len(self.table):
                    self.grow(len(x))
                return self.lin(x) * self.table[: len(x)]
        model = Rotary()
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        def evaluate():
            with torch.inference_mode():
                return model(torch.randn(9, 4)).sum()
        for epoch in range(2):
            for i in range(100):
                opt.zero_grad()
                model(torch.randn(4, 4)).sum().backward()
                opt.step()
            evaluate()
    """
    told = explained(tmp_path, program, "inference-tensor")
    assert told.headline.startswith("`self.table` is made in inference mode")
