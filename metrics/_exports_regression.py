from .regression.elementwise import RootMeanSquaredError

__all__ = ["RootMeanSquaredError"]
