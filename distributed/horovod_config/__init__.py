def horovod_env(config: object, **overrides: object) -> dict[str, str]:
    raise NotImplementedError
