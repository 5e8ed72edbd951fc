"""Turns Horovod's YAML file, and horovodrun's flags, into checked environment variables."""

from .environ import horovod_env, launch_env

__all__ = ["horovod_env", "launch_env"]
