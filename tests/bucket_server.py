"""As much of S3, Google Cloud Storage and Azure Blob Storage as a download takes. It also runs in a pod."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

TIME = "Thu, 01 Jan 2026 00:00:00 GMT"


class Bucket(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query, key = dict(parse_qsl(url.query)), unquote(url.path).lstrip("/").partition("/")[2]
        self.server.authorizations.add(self.headers.get("Authorization"))
        if not key:
            return self.answer(200, self.listing(query))
        if key not in self.server.files:
            return self.answer(404, "")
        self.server.downloads.append(key)
        print("GET", key, flush=True)
        return self.answer(200, self.server.files[key])

    def listing(self, query):
        prefix = query.get("prefix", "")
        keys = sorted(key for key in self.server.files if key.startswith(prefix))
        deep = [key for key in keys if "delimiter" in query and "/" in key.removeprefix(prefix)]
        folders = sorted({escape(prefix + key.removeprefix(prefix).partition("/")[0] + "/") for key in deep})
        sizes = {escape(key): len(self.server.files[key].encode()) for key in keys if key not in deep}
        if "comp" in query:
            facts = f"<Last-Modified>{TIME}</Last-Modified><Content-Type>text/plain</Content-Type>"
            blob = "<Blob><Name>{}</Name><Properties>{}<Content-Length>{}</Content-Length></Properties></Blob>"
            entries = [blob.format(key, facts, size) for key, size in sizes.items()]
            entries += [f"<BlobPrefix><Name>{folder}</Name></BlobPrefix>" for folder in folders]
            return f"<EnumerationResults><Blobs>{''.join(entries)}</Blobs></EnumerationResults>"
        file = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        entries = [file.format(key, size) for key, size in sizes.items()]
        entries += [f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>" for folder in folders]
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"

    def answer(self, status, text):
        self.send_response(status)
        for name, value in (("Content-Length", len(text.encode())), ("Last-Modified", TIME), ("ETag", '"1"')):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def bucket_server(address, files):
    server = ThreadingHTTPServer(address, Bucket)
    server.files, server.downloads, server.authorizations = files, [], set()
    return server


if __name__ == "__main__":
    bucket_server(("", 9000), json.loads(sys.argv[1])).serve_forever()
