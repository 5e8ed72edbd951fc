"""The MONAI recipe runs on two ranks, and its scores are those of MONAI's own metric."""

import csv
import json
import re
from importlib.util import find_spec

import pytest

from helpers import run_python
from manual import blocks, script_of

PAGE = "docs/recipes/monai.md"
SCORE = r"0\.\d\d"

# It follows the page's code, so that it sees the trained network.
REFERENCE = """
if world().rank == 0:
    import json
    from pathlib import Path

    from monai.metrics import DiceMetric

    images, y = (torch.tensor(np.stack([each[key] for each in cases[64:]])) for key in ("image", "label"))
    with torch.no_grad():
        y_pred = torch.cat([unet.eval()(batch).argmax(1, keepdim=True) for batch in images.split(4)])
    scores = DiceMetric(include_background=False, num_classes=2)(y_pred, y).flatten().tolist()
    Path("reference.json").write_text(json.dumps([world().size, evaluator.state.metrics["dice"], scores]))
"""


@pytest.mark.slow
@pytest.mark.skipif(find_spec("monai") is None, reason="needs MONAI")
def test_each_image_gets_monais_dice_once(tmp_path):
    script = script_of(PAGE, tmp_path / "segment.py")
    script.write_text(script.read_text(encoding="utf-8") + REFERENCE, encoding="utf-8")
    assert "instep run -n 2 segment.py" in blocks(PAGE, "sh")[0]
    printed = run_python("-m", "instep.cli", "run", "--backend", "gloo", "-n", 2, script, cwd=tmp_path)

    (shown,) = blocks(PAGE, "text")
    assert re.sub(SCORE, "", printed) == re.sub(SCORE, "", shown)
    ranks, mean, scores = json.loads((tmp_path / "reference.json").read_text())
    assert ranks == 2
    assert mean == pytest.approx(sum(scores) / 11, abs=1e-6)
    # Training rounds differently on another processor.
    assert mean == pytest.approx(float(re.findall(SCORE, shown)[0]), abs=0.03)

    rows = list(csv.DictReader((tmp_path / "images.csv").read_text().splitlines()))
    assert [int(row["index"]) for row in rows] == list(range(11))
    assert [float(row["dice"]) for row in rows] == pytest.approx(scores, abs=1e-6)
    (best,) = (tmp_path / "best").glob("*.pt")
    assert float(best.stem.removeprefix("model_dice=")) >= round(mean, 4)
