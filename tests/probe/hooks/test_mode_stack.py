"""The mode stack that `torch._C` shows holds only the program's modes, in both tiers."""

import pytest
from forked import run_file, write_program

SETUP = """
        from torch.overrides import BaseTorchFunctionMode
        weight = torch.ones(1, requires_grad=True)
        def show():
            count = torch._C._len_torch_function_stack()
            print([type(torch._C._get_function_stack_at(at)).__name__ for at in range(count)])
        def step():
            show()
            (weight * torch.ones(1)).backward()
"""
PROGRAMS = {
    "no mode": """
        for _ in range(12):
            step()
    """,
    "modes that span a switch of tier": """
        for count in range(8):
            with BaseTorchFunctionMode(), torch.device("cpu"), BaseTorchFunctionMode():
                for _ in range(count):
                    step()
            step()
    """,
    "a device block that spans a switch of tier": """
        for count in range(8):
            with torch.device("cpu"):
                for _ in range(count):
                    step()
            step()
    """,
    "a default device": """
        for count in range(8):
            torch.set_default_device("cpu" if count % 3 else None)
            step()
            step()
    """,
    "a stack that is emptied and filled again": """
        from torch._dynamo import utils
        for count in range(8):
            with BaseTorchFunctionMode():
                modes = utils.get_torch_function_mode_stack()
                utils.clear_torch_function_mode_stack()
                step()
                utils.set_torch_function_mode_stack(modes)
                step()
            try:
                torch._C._pop_torch_function_stack()
            except RuntimeError as error:
                print(error)
    """,
    "a mode inside compiled code": """
        @torch.compile(backend="eager")
        def double(x):
            with BaseTorchFunctionMode():
                torch._dynamo.graph_break()
                return x * 2 + torch._C._len_torch_function_stack()
        for _ in range(6):
            print(double(torch.ones(1)))
            step()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_sees_only_its_own_modes(name, tmp_path):
    path = write_program(tmp_path, SETUP + PROGRAMS[name])
    alone, watched = run_file(path, watched=False), run_file(path, alternating=True, ignore=("stale-gradient",))
    assert (alone.status, watched.status, watched.stdout) == (0, 0, alone.stdout), watched.stderr
    assert 0 < watched.coverage.checked_closely < watched.coverage.backward_passes
