def rows(device):
    return []
