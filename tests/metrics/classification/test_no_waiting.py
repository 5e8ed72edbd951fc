"""Updates never wait for the device: they run on tensors that have a shape, but no values to wait for."""

import pytest
import torch

from catalogue import classification, curves, ranking


@pytest.mark.parametrize("family", [classification, curves, ranking], ids=lambda family: family.__name__)
def test_terms_need_no_values(family):
    for row in family.ROWS:
        metric = row.build()
        for leaf in metric._leaves() if hasattr(metric, "_leaves") else [metric]:
            with torch.inference_mode():
                leaf._fold(leaf.inputs.read(*(column.to("meta") for column in row.data())))
            assert leaf._state._running, row
