"""`python -m data.annotate` against a scripted server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from data import Annotation, annotate, read

NOTE = {"call": 0, "parameter": "x", "specification": "x counts.", "modification": None}
GOOD = "```json\n" + json.dumps({"reasoning": "f fits.", "annotations": [NOTE]}) + "\n```"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        reply = self.server.script.pop(0)
        self.send_response(reply if isinstance(reply, int) else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(annotate, "RETRY_WAITS", (0, 0))
    row = {"tools": [{"name": "f"}], "calls": [{"name": "f", "arguments": {"x": 1}}]}
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(row | {"question": f"ask{n}"}) for n in range(3)))
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def run(*script, out="out.jsonl"):
        server.script, server.requests = list(script), []
        url = f"http://127.0.0.1:{server.server_port}/v1"
        annotate.main([str(tmp_path / "in.jsonl"), "--url", url, "--model", "big", "--out", str(tmp_path / out)])
        return server.requests

    yield run
    server.shutdown()
    server.server_close()


def test_the_models_words_replace_the_derived_ones(run, tmp_path):
    path, key, body = run(429, GOOD, 503, GOOD, GOOD)[0]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer made-up", "big")
    assert "ask0" in body["messages"][0]["content"]
    written = [(example.reasoning, example.annotations) for example in read(str(tmp_path / "out.jsonl"))]
    assert written == [("f fits.", [Annotation(0, "x", "x counts.")])] * 3


@pytest.mark.parametrize("failure", [[401], [500, 500, 500]])
def test_a_failure_loses_no_finished_work(run, tmp_path, failure):
    with pytest.raises(SystemExit, match=str(failure[0])):
        run(GOOD, *failure)
    with (tmp_path / "out.jsonl").open("a") as file:
        file.write('{"id": "1", "mess')  # as a kill would leave it
    assert len(run(GOOD, GOOD)) == 2
    assert [example.id for example in read(str(tmp_path / "out.jsonl"))] == ["0", "1", "2"]


def test_unusable_replies_are_counted_and_asked_for_again(run, tmp_path):
    with pytest.raises(SystemExit, match="2 replies were unusable"):
        run("Sorry.", GOOD, '{"reasoning": "f fits.", "annotations": []}')
    assert len(run(GOOD, GOOD)) == 2
    assert len(read(str(tmp_path / "out.jsonl"))) == 3


@pytest.mark.parametrize("content", ["notes", '{"id": "0", "messages": []}\n'])
def test_another_file_is_not_overwritten(run, tmp_path, content):
    (tmp_path / "out.jsonl").write_text(content)
    with pytest.raises(SystemExit, match="not an earlier output"):
        run()
    assert (tmp_path / "out.jsonl").read_text() == content
    with pytest.raises(SystemExit, match="another file"):
        run(out="in.jsonl")
