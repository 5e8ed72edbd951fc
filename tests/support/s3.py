"""An S3 server on loopback, which can be made to fail. It is moto's, in a process of its own.

with serving() as s3:
    url = s3.new_bucket()                     # "s3://bucket-1a2b3c4d"
    s3.fail("PUT", "partNumber", after=1)     # in mid-upload, until s3.recover()
    ranks.run(lambda: (s3.connect(), ...))    # a new process takes s3.environ instead
"""

import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from unittest import mock
from urllib.parse import unquote
from xml.etree import ElementTree

import fsspec

_CONTROL = "/_control"
_connecting, _connected = threading.Lock(), []


@dataclass(frozen=True)
class S3:
    """It can be pickled, and any process can call its methods."""

    port: int

    @property
    def environ(self):
        """With these a client talks to this server alone, and reads no real credentials."""
        endpoint = f"http://127.0.0.1:{self.port}"
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": "made-up-key",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    def connect(self):
        """Points this process at the server. A pooled rank may still have a client of an earlier one."""
        with _connecting:
            os.environ.update(self.environ)
            if _connected != [self]:
                _connected[:] = [self]
                fsspec.get_filesystem_class("s3").clear_instance_cache()

    def new_bucket(self):
        self._request("PUT", f"/{(name := f'bucket-{secrets.token_hex(4)}')}")
        return f"s3://{name}"

    def fail(self, method="", containing="", *, after=0, times=None, drops_connection=False):
        """Requests with that method and that text in their path or query fail, once ``after`` have passed."""
        fault = {"method": method, "containing": containing, "after": after, "times": times}
        self._request("POST", _CONTROL, json.dumps(fault | {"drops_connection": drops_connection}))

    def recover(self):
        self._request("POST", _CONTROL, "null")

    def requests(self):
        """Those since the last call, as [method, path and query, access key]."""
        return json.loads(self._request("GET", _CONTROL))

    def open_uploads(self, bucket):
        """The keys of the uploads that were neither completed nor aborted."""
        listing = self._request("GET", f"/{bucket.removeprefix('s3://')}?uploads")
        return [key.text for key in ElementTree.fromstring(listing).findall(".//{*}Upload/{*}Key")]

    def _request(self, method, path, body=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, body, {"X-From-Test": "1"})
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return response.read()
        finally:
            connection.close()


@contextmanager
def serving():
    """Gives an `S3`, to which this process is connected until the end."""
    command, pipe = [sys.executable, "-I", __file__], subprocess.PIPE
    # The server ends when its input does, so it cannot outlive this process.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as server, mock.patch.dict(os.environ):
        try:
            (s3 := S3(int(server.stdout.readline()))).connect()
            yield s3
        finally:
            server.kill()


class _WithFaults:
    def __init__(self, app):
        self._app, self._fault, self._requests = app, None, []

    def __call__(self, environ, start_response):
        method, target = environ["REQUEST_METHOD"], unquote(environ["RAW_URI"])
        if target == _CONTROL:
            return self._control(method, environ, start_response)
        if "HTTP_X_FROM_TEST" not in environ:
            key = environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition("/")[0]
            self._requests.append([method, target, key])
            if (fault := self._fault) and _strikes(fault, method, target):
                _body(environ)
                if fault["drops_connection"]:
                    environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
                start_response("500 Internal Server Error", [("Content-Type", "application/xml")])
                return [b"<Error><Code>InternalError</Code><Message>The test broke it</Message></Error>"]
        return self._app(environ, start_response)

    def _control(self, method, environ, start_response):
        requests = []
        if method == "POST":
            self._fault = json.loads(_body(environ))
        else:
            requests, self._requests = self._requests, []
        start_response("200 OK", [])
        return [json.dumps(requests).encode()]


def _strikes(fault, method, target):
    if fault["method"] not in ("", method) or fault["containing"] not in target:
        return False
    fault["after"] -= 1
    return fault["after"] < 0 and (fault["times"] is None or -fault["after"] <= fault["times"])


def _body(environ):
    return environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))


def _serve():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, _WithFaults(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve()
