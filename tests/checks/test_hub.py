import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from smrun.checks import hub as hub_module
from smrun.checks.suite import hub_checks
from smrun.cluster.network import free_port
from support.checks import job, script

TOKEN = "hf_" + "x" * 30
WEIGHTS = {"model-00001-of-00002.safetensors": 1 << 20, "model-00002-of-00002.safetensors": 1 << 20}
MODELS = {
    "org/open": (False, {**WEIGHTS, "pytorch_model.bin": 1 << 60, "original/model.safetensors": 1 << 60}),
    "org/gated": ("manual", WEIGHTS),
    "org/huge": (False, {"pytorch_model.bin": 1 << 60}),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if name == "org/silent":
            self.server.closing.wait(60)
        elif name == "org/gated/auth-check":
            self.reply(200 if allowed else 403, {} if allowed else {"X-Error-Code": "GatedRepo"})
        elif name in MODELS:
            gated, files = MODELS[name]
            siblings = [{"rfilename": file, "size": size} for file, size in files.items()]
            self.reply(200, body=json.dumps({"gated": gated, "siblings": siblings}))
        else:
            self.reply(
                *{
                    "org/renamed": (307, {"Location": "/api/models/org/open"}),
                    "org/moved": (307, {"Location": f"http://localhost:{self.server.server_port}/elsewhere"}),
                    "org/limited": (429,),
                    "org/unmirrored": (404,),
                    "org/portal": (200, {}, "<html>"),
                }.get(name, (401, {"X-Error-Code": "RepoNotFound"}))
            )

    def reply(self, status, headers=None, body=""):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.closing = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def ask(server, tmp_path):
    def check(model=None, env=None, *, imports=("transformers",), **hyperparameters):
        source = script(*imports, hub_models=(model,) if model else ())
        environ = {
            "HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}/",
            **(env or {}),
        }
        [result] = hub_checks(job(tmp_path / "ml", hyperparameters=hyperparameters), source, environ)
        return result

    return check


def test_an_open_model_takes_one_request(ask, server):
    check = ask("org/open")
    assert (check.status, check.seen) == ("pass", "org/open can be downloaded (2 MiB)")
    assert server.requests == [("/api/models/org/open?blobs=true", None)]


@pytest.mark.parametrize(
    ("model", "token", "status", "words"),
    [
        ("org/gated", "", "warn", "is gated, and the job has no token"),
        ("org/gated", "hf_other", "warn", "the job's token gives no access"),
        ("org/gated", f"{TOKEN}\r\n", "pass", "can be downloaded"),
        ("org/misspelt", "", "warn", "is private or does not exist"),
        ("org/huge", "", "warn", "The weights of org/huge take"),
        ("org/renamed", "", "pass", "can be downloaded"),
        ("org/limited", "", "skip", "HTTP 429"),
        ("org/unmirrored", "", "skip", "HTTP 404"),
        ("org/portal", "", "skip", "no usable answer"),
    ],
)
def test_the_hubs_answers(ask, model, token, status, words):
    check = ask(model, {"HF_TOKEN": token})
    assert check.status == status
    assert words in check.seen


def test_a_token_from_a_hyperparameter_or_a_login(ask, tmp_path):
    assert ask("org/gated", hf_token=TOKEN).status == "pass"
    (tmp_path / "token").write_text(TOKEN)
    assert ask("org/gated", {"HF_HOME": str(tmp_path)}).status == "pass"


def test_the_token_follows_no_redirect_to_another_site(ask, server):
    assert ask("org/moved", {"HF_TOKEN": TOKEN}).status == "skip"
    assert len(server.requests) == 1


def test_a_hyperparameter_replaces_the_scripts_default(ask):
    assert ask("org/gated", **{"Model-Name-Or-Path": "org/open"}).status == "pass"


def test_when_nothing_is_asked(ask, server, tmp_path):
    (tmp_path / "ml/code/models/mine").mkdir(parents=True)
    snapshot = tmp_path / ".cache/huggingface/hub/models--org--huge/snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").touch()
    checks = [
        ask(),
        ask("org/gated", {"HF_HUB_OFFLINE": "true"}),
        ask("org/huge"),
        ask("org/gated", model_id="/opt/ml/input/data/model"),
        ask(model_id="models/mine"),
        ask(model_name="resnet50"),
        ask(model_name="team/experiment", imports=["torch"]),
        ask(model_id="../../whoami"),
    ]
    assert {check.status for check in checks} == {"skip"}
    assert server.requests == []


def test_a_hub_out_of_reach_warns_of_a_model_that_is_not_cached(ask, monkeypatch):
    refused = ask("org/open", {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    monkeypatch.setattr(hub_module, "TIMEOUT_S", 0.2)
    for check in (refused, ask("org/silent")):
        assert check.status == "warn"
        assert "cannot be reached" in check.seen
