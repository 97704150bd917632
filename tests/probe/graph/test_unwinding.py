"""Deep graphs are checked, and are freed as they are alone, on a small stack too."""

import gc
import weakref

import pytest
import torch
from forked import marked_lines, run_file, write_program

from gradsan.probe.graph.unwinding import SEGMENT
from gradsan.probe.graph.walk import DEEPEST, walk_graph, walk_whole

# Without joints, this stack overflows at a chain of about 1,200 nodes.
ON_SMALL_STACK = """
        import threading
        threading.stack_size(256 * 1024)
        def in_thread(action):
            thread = threading.Thread(target=action)
            thread.start()
            thread.join()
        weight = torch.ones(1, requires_grad=True)
        kept = []
"""
CHAINS = {
    "one chain": """
        total = weight
        for _ in range(9_900):
            total = total * 1
        total.backward()
    """,
    "a chain whose backward fails": """
        total = weight
        for _ in range(12_000):
            total = total.tanh()
        total += 1
        try:
            total.backward()
        except RuntimeError:
            pass
    """,
    "a total that grows": """
        total = torch.zeros(1)
        for step in range(30):
            for _ in range(100):
                total += weight
            total.backward(retain_graph=True)
    """,
    "a total that grows in light steps, which hook the nodes near the loss": """
        total = weight
        for step in range(110):
            total = weight if step < 60 else total
            total = (total + 1).sqrt()
            for _ in range(50):
                total = total * 1
            total.backward(retain_graph=True)
    """,
    "a chain in which each thread numbers its node 0": """
        kept.append(weight)
        for _ in range(2_000):
            in_thread(lambda: kept.append(kept.pop() * 1))
        total = kept.pop()
        total.backward()
    """,
}
FREE = """
        kept.append(total)
        del total
        in_thread(kept.clear)
        print("freed")
"""


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_is_freed_on_a_small_stack(name, tmp_path):
    outcome = run_file(write_program(tmp_path, ON_SMALL_STACK + CHAINS[name] + FREE))
    assert (outcome.status, outcome.stdout, outcome.stderr) == (0, "freed\n", "")


def test_a_deep_graph_is_checked_and_so_are_those_after_it(tmp_path):
    program = f"""
        weight = torch.ones(2, requires_grad=True)
        total = first = weight.exp()
        for _ in range({DEEPEST + 100}):
            total = total * 1
        first.data.mul_(2)  # guilty
        total.sum().backward()
        later = weight.sigmoid()
        later.data.mul_(2)  # guilty
        later.sum().backward()
    """
    path = write_program(tmp_path, program)
    outcome = run_file(path)
    assert [(f.rule, f.cause.line) for f in outcome.alarms] == [("hidden-write", line) for line in marked_lines(path)]
    assert (outcome.coverage.checked_closely, outcome.coverage.unseen) == (2, [])


@pytest.mark.parametrize("walk", [walk_whole, lambda roots: walk_graph(roots, 5 * SEGMENT)], ids=["whole", "newest"])
def test_joints_free_each_part_of_a_graph_when_the_program_drops_it(walk):
    total, storages, middle = torch.ones(1, requires_grad=True), [], None
    for index in range(10 * SEGMENT):
        total = total.tanh()
        storages.append(weakref.ref(total.untyped_storage()))
        middle = total if index == 7 * SEGMENT else middle
    assert any(node.metadata for node in walk([total.grad_fn]).nodes)
    gc.disable()
    try:
        del total
        assert [index for index, storage in enumerate(storages) if storage()] == list(range(7 * SEGMENT + 1))
        del middle
        assert not any(storage() for storage in storages)
    finally:
        gc.enable()
