"""Differentiable architecture search: GDAS (Dong and Yang 2019) and DARTS (Liu et al. 2019).

network = SearchNetwork(in_channels=3, classes=10, settings=Settings.published("gdas"))
genotype = run_search(network, train_loader, valid_loader, checkpoint="search.pt")
model = Network(genotype, in_channels=3, classes=10)
"""

from ._candidates import CANDIDATES
from ._checkpoint import CheckpointError
from ._genotype import Genotype
from ._loop import Epoch, run_search
from ._networks import Network, SearchNetwork
from ._settings import Settings

__all__ = ["CANDIDATES", "CheckpointError", "Epoch", "Genotype", "Network", "SearchNetwork", "Settings", "run_search"]
