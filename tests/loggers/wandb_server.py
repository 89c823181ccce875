"""As much of a W&B server as the real client needs, on loopback."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "k" * 40


class Server(ThreadingHTTPServer):
    """Answers with status 503 to every request in whose path or body the pattern `down` is found."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down, self.refused, self.asked = None, 0, []
        self.runs, self.history, self.exit_codes = {}, [], []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        """The client may hang up."""

    def answer(self, name, given):
        project = {"id": "p", "name": "lockstep", "entity": {"id": "e", "name": "someone"}}
        if name == "UpsertBucket":
            run = self.runs.setdefault(given.get("name") or given["id"], {"config": "{}"})
            run |= {
                "id": given.get("name") or given["id"],
                "name": given.get("name") or given["id"],
                "project": project,
            }
            return {"upsertBucket": {"bucket": run | {"displayName": "a run", "historyLineCount": len(self.history)}}}
        if name == "RunResumeStatus":
            tail = json.dumps([json.dumps(row) for row in self.history[-1:]])
            counts = {"historyLineCount": len(self.history), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": tail, "eventsTail": "[]", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            run = self.runs.get(given["name"])
            return {"model": project | {"bucket": run and run | counts | tails}}
        if name == "CreateRunFiles":
            files = [{"name": each, "uploadUrl": f"{self.url}/upload"} for each in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        viewer = {"id": "u", "entity": "someone", "username": "someone", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def stream(self, given):
        chunk = given.get("files", {}).get("wandb-history.jsonl")
        if chunk:
            self.history[chunk["offset"] :] = map(json.loads, chunk["content"])
        if given.get("complete"):
            self.exit_codes.append(given["exitcode"])
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = (gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body).decode("latin-1")
        server, status, reply = self.server, 200, {}
        if server.down and re.search(server.down, self.path + text):
            status, server.refused = 503, server.refused + 1
        elif self.path == "/graphql":
            request = json.loads(text)
            name = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            server.asked.append(name)
            reply = {"data": server.answer(name, request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            reply = server.stream(json.loads(text))
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_): ...
