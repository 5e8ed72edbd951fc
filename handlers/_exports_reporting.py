from .gpu_stats import GpuStats
from .progress_bar import ProgressBar
from .rank_zero import RankZero
from .tensorboard.handler import TensorBoard

__all__ = ["GpuStats", "ProgressBar", "RankZero", "TensorBoard"]
