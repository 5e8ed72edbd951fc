"""The only code that touches torch.distributed, Horovod and torch-xla."""
