"""A hub on loopback, which counts the bytes that it serves and fails when told to."""

import hashlib
import io
import json
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq


def parquet(columns, rows_per_group):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, row_group_size=rows_per_group)
    return sink.getvalue()


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.heads = {}, {}
        self.served = 0  # bytes of files
        self.down_until = 0  # until this time, every answer is a 503
        self.drops = 0  # how many of the next answers from files are cut off halfway
        self.before_file = lambda: None
        self.environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed in the middle of their requests."""

    def push(self, name, files):
        """Gives the new commit."""
        blobs = {path: (content, hashlib.sha1(content).hexdigest()) for path, content in files.items()}
        commit = hashlib.sha1(repr([name, [(path, oid) for path, (_, oid) in blobs.items()]]).encode()).hexdigest()
        self.commits[commit], self.heads[name] = blobs, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        match = re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", unquote(url.path)
        )
        if time.monotonic() < hub.down_until:
            return self.answer(503)
        if not match or match[1] not in hub.heads:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        name, action, revision, path = match.groups()
        commit = hub.heads[name] if revision in (None, "main") else revision
        if commit not in hub.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        entries = {str(x): {"type": "directory", "path": x, "oid": commit} for file in files for x in _folders(file)}
        entries |= {x: {"type": "file", "path": x, "size": len(data), "oid": oid} for x, (data, oid) in files.items()}

        if action in (None, "revision"):
            return self.json({"id": name, "sha": commit, "siblings": [{"rfilename": x} for x in files]})
        if action == "paths-info":
            asked = [unquote(x) for x in re.findall(r"paths=([^&]*)", body)]
            return self.json([entries[x] for x in asked if x in entries])
        if action == "tree" and (not path or (path in entries and path not in files)):
            deep = "recursive=true" in url.query.lower()
            below = {x.removeprefix(f"{path}/"): y for x, y in entries.items() if not path or x.startswith(f"{path}/")}
            return self.json([entry for rest, entry in below.items() if deep or "/" not in rest])
        if action == "resolve" and path in files:
            return self.file(*files[path], commit)
        return self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_HEAD = do_POST = do_GET

    def file(self, content, oid, commit):
        hub, status, headers = self.server, 200, {"X-Repo-Commit": commit, "ETag": f'"{oid}"'}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            hub.before_file()
            start, end = int(asked[1]), int(asked[2] or len(content) - 1)
            status, headers["Content-Range"] = 206, f"bytes {start}-{end}/{len(content)}"
            content = content[start : end + 1]
        if hub.drops and self.command == "GET":
            hub.drops, self.close_connection = hub.drops - 1, True
            headers["Content-Length"], content = len(content), content[: len(content) // 2]
        hub.served += len(content) * (self.command == "GET")
        self.answer(status, content, headers)

    def json(self, value):
        self.answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def _folders(path):
    return ["/".join(path.split("/")[:depth]) for depth in range(1, path.count("/") + 1)]
