"""A run's folder on an S3 server on loopback. The checks read a copy of it on the disk."""

import importlib.util
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import fsspec

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "support"))
import s3

serving = s3.serving


def why_no_server():
    missing = [name for name in ("s3fs", "moto", "flask") if not importlib.util.find_spec(name)]
    return f'{missing[0]} is missing: pip install s3fs "moto[s3]" flask flask-cors' if missing else None


class Bucket(NamedTuple):
    server: s3.S3
    root: str

    @property
    def url(self):
        return f"{self.root}/run"

    def copy_to(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for key in (store := _store()).find(self.url):
            path = folder / f"s3://{key}".removeprefix(f"{self.url}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.cat_file(key))

    def follow(self, path, folder):
        """Does to the bucket what was done to this file of the copy."""
        url = f"{self.url}/{path.relative_to(folder)}"
        if path.exists():
            _store().pipe_file(url, path.read_bytes())
        else:
            _store().rm_file(url)

    def open_uploads(self):
        return self.server.open_uploads(self.root)


def _store():
    return fsspec.filesystem("s3", use_listings_cache=False)
