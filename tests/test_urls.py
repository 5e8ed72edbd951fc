"""Telling URLs from paths, and hiding their credentials."""

import errno
from pathlib import Path

import pytest

from instep.common.urls import is_url, joined, parent_and_name, path_or_url, redacted, reporting_failures


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sftp://me:pass@host:22/run", "sftp://***@host:22/run"),
        ("s3://KEY:ab/cd+e@bucket/recall@5=0.3.pt", "s3://***@bucket/recall@5=0.3.pt"),
        ("s3://KEY:a@b?c@bucket", "s3://***"),
        ("https://token@host/a.pt", "https://***@host/a.pt"),
        ("cannot open 'https://host/a.pt?sv=1&sig=a%2F'.", "cannot open 'https://host/a.pt?***'."),
        ("https://host:80/a.pt?by=me@work&sig=abc", "https://***"),
        ("zip://a.pt::simplecache::s3://KEY:pass@bucket/b", "zip://a.pt::simplecache::s3://***@bucket/b"),
        ("from ftp://a:b@one/x to ftp://c:d@two/y", "from ftp://***@one/x to ftp://***@two/y"),
        ("is s3://bucket/top@1 in runs/a:b@c? Yes", "is s3://bucket/top@1 in runs/a:b@c? Yes"),
    ],
)
def test_credentials_are_hidden_in_any_text(text, expected):
    assert redacted(text) == expected


def test_what_is_a_url():
    assert all(map(is_url, ["s3://bucket", "simplecache::gs://bucket/run", "file:///run"]))
    assert not any(map(is_url, ["run", "C://run", "runs/s3://bucket", "12:30/run", None]))
    assert [path_or_url(each) for each in ("file:///run", "12:/run")] == [Path("/run"), Path("12:/run")]


def test_a_url_that_has_been_through_path_is_refused():
    with pytest.raises(ValueError, match="Pass the URL as a str"):
        path_or_url(Path("s3://bucket/run"))


@pytest.mark.parametrize("url", ["memory://a.pt", "s3://k:a/b?c@bucket/a.pt", "https://host/x/a.pt?sig=a/b"])
def test_a_url_splits_into_its_folder_and_name(url):
    parent, name = parent_and_name(url)
    assert (name, joined(parent, name)) == ("a.pt", url)


def test_a_drivers_error_loses_the_password_in_any_form_and_its_chain():
    with (
        pytest.raises(OSError, match="login with") as caught,
        reporting_failures("ftp://me:open%2Fsesame@host"),
    ):
        raise RuntimeError("login with open/sesame failed")
    error = caught.value
    assert "sesame" not in f"{error} {error!r}"
    assert (error.errno, error.__cause__, error.__context__) == (errno.EIO, None, None)
