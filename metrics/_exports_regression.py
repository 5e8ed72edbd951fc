from .distances import CosineSimilarity, MeanPairwiseDistance
from .distributions import Entropy, JSDivergence, KLDivergence, MutualInformation
from .images import PSNR, SSIM
from .regression.elementwise import RootMeanSquaredError

__all__ = [
    "PSNR",
    "SSIM",
    "CosineSimilarity",
    "Entropy",
    "JSDivergence",
    "KLDivergence",
    "MeanPairwiseDistance",
    "MutualInformation",
    "RootMeanSquaredError",
]
