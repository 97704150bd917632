"""Sharded parameters that no update reaches: the optimizer is older than they are, or FSDP keeps their gradients."""

import weakref

from gradsan.findings.model import Finding
from gradsan.history.ranks import HeldBack, Resharded
from gradsan.history.values import Backward, Leaf, Optimizer, Stack
from gradsan.rules.base import Context, handles
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.rules.silent.not_optimized_frozen import FrozenByMistake
from gradsan.rules.silent.not_optimized_steps import AT_EXIT, NAME
from gradsan.rules.suspects import Repeated, Tally

# A loop may call `step` after each micro-batch, of which only the last gets gradients.
_LONGEST_ACCUMULATION = 40


class ShardsLeftOut(FrozenByMistake):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # For each sharded parameter, the optimizer that holds what it replaced, and the call that did so.
        self._replacing: weakref.WeakKeyDictionary[Leaf, tuple[Optimizer, Stack]] = weakref.WeakKeyDictionary()
        self._held = Tally[HeldBack](self, self._tell_held, _LONGEST_ACCUMULATION, AT_EXIT)
        self._was_released = False

    @handles(Resharded)
    def resharded(self, event: Resharded) -> None:
        if event.old.optimizers:
            self._replacing[event.new] = event.old.optimizers[-1], event.stack

    @handles(HeldBack)
    def held_back(self, event: HeldBack) -> None:
        self._was_released |= not event.leaves
        if not self._was_released:
            self._held.count(event.switch, event)
        for key in list(self._held) if self._was_released else ():
            self._held.acquit(key)

    def _tell_held(self, suspect: Repeated[HeldBack]) -> Finding:
        held = suspect.latest
        message = f"the optimizer gets no gradient for {leaves_words(held.leaves, self.context)}, as FSDP keeps it back"
        is_cut_short = self.context.history.was_stopped or self.context.history.has_crashed
        story = Story(NAME, message, held.switch, None, "note" if is_cut_short else "warning")
        story.then(held.switch, "this switches the reduction off, and nothing switches it on again")
        story.then(held.stack, "so `.grad` is None here, and this leaves them as they are")
        return story.help("pass `True` before each step's last backward").finding

    def tell_sharded_late(self, leaves: list[Leaf], backward: Backward) -> Finding | None:
        """If an optimizer holds what these leaves have replaced."""
        optimizer = next((self._replacing[leaf][0] for leaf in leaves if leaf in self._replacing), None)
        if optimizer is None or not optimizer.has_stepped:
            return None
        replacing = {leaf: at for leaf, (by, at) in self._replacing.items() if by is optimizer and not leaf.optimizers}
        sharding = min(replacing.items(), key=lambda pair: pair[0].made_clock)[1]
        message = (
            "the optimizer holds the parameters that `fully_shard` has replaced, so it trains none of the new ones"
        )
        story = Story(NAME, message, optimizer.made_at, backward.step, "warning")
        story.then(optimizer.made_at, "the optimizer takes the parameters that exist now")
        story.then(sharding, "this replaces them with sharded ones")
        story.then(backward.stack, f"this gives gradients to {leaves_words(list(replacing), self.context)}")
        story.then(optimizer.stepped_at, "this looks for gradients on the old ones")
        return story.help("build the optimizer after the last `fully_shard`").finding
