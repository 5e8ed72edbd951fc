"""Has MONAI run the bundle: instep run -n 2 examples/monai_bundle/run.py"""

from pathlib import Path

import monai.bundle

if __name__ == "__main__":
    monai.bundle.run(config_file=str(Path(__file__).parent / "configs" / "train.yaml"))
