def horovod_env(config, **overrides):
    raise NotImplementedError
