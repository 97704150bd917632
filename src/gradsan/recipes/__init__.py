"""Working versions of components whose gradients are easy to get wrong. They need torch alone."""

from gradsan.recipes import search
from gradsan.recipes.dcgan import dcgan_init
from gradsan.recipes.filter_penalty import FilterPenalty
from gradsan.recipes.hawkes import hawkes_log_likelihood
from gradsan.recipes.running_batch_norm import RunningBatchNorm

__all__ = ["FilterPenalty", "RunningBatchNorm", "dcgan_init", "hawkes_log_likelihood", "search"]
