"""Failures that really happen here, read from the process's record and again from its output alone."""

import subprocess
import sys

import pytest
from msgspec.structs import replace

from smrun.diagnose.diagnose import diagnose
from smrun.diagnose.explain import explain
from smrun.diagnose.model import Evidence
from support.provoke import Provoker, free_port

HUB = """
import http.server, threading, transformers, huggingface_hub.constants as c, huggingface_hub.utils._http as h
class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response({status}); self.send_header("X-Error-Code", "{code}"); self.end_headers()
    do_GET = do_HEAD
    def log_message(self, *_): pass
hub = http.server.HTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=hub.serve_forever, daemon=True).start() if {status} else hub.server_close()
c.ENDPOINT = f"http://127.0.0.1:{{hub.server_port}}"; h.time.sleep = lambda _: None
c.HUGGINGFACE_CO_URL_TEMPLATE = c.ENDPOINT + "/{{repo_id}}/resolve/{{revision}}/{{filename}}"
transformers.AutoConfig.from_pretrained("org/model", cache_dir="cache")
"""
TRAINER = """
import torch, transformers
args = transformers.TrainingArguments("out", use_cpu=True, report_to="none")
trainer = transformers.Trainer(torch.nn.Linear(1, 1), args, train_dataset=[{}])
"""
LOADER = """
import ctypes, os, signal, torch
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): {}
for batch in torch.utils.data.DataLoader(Rows(), num_workers=1): pass
"""

# The script; then the cause, words of the error, and the line of the frame.
ALONE = {
    "plain": ("x = {}\nx['label']", "user-script-error", "KeyError: 'label'", 2),
    "custom": (
        "class Diverged(Exception): pass\nraise Diverged('at 7')",
        "user-script-error",
        "Diverged: at 7",
        2,
    ),
    "nameless": ("class boom(Exception): pass\ndef f(): raise boom\nf()", "user-script-error", "boom", 2),
    "lines": ("raise ValueError('first\\n\\nsecond')", "user-script-error", "first second", 1),
    "note": ("e = OSError('a')\ne.add_note('in shard 3')\nraise e", "user-script-error", "a in shard 3", 3),
    "assert": ("assert 1 == 2", "user-script-error", "AssertionError", 1),
    "syntax": ("import os\ndef f(:", "user-script-error", "SyntaxError", 2),
    "recursion": ("def f(): f()\nf()", "user-script-error", "RecursionError", 1),
    "chained": (
        "try: {}['k']\nexcept KeyError as e: raise RuntimeError('no data') from e",
        *("user-script-error", "no data. Caused by: KeyError: 'k' (at", 2),
    ),
    "bug-in-handler": (
        "import torch\ntry: raise torch.OutOfMemoryError('CUDA out of memory.')\nexcept RuntimeError: shrink()",
        *("user-script-error", "NameError", 3),
    ),
    "wrapped": (
        "try: bytearray(1 << 60)\nexcept Exception as e: raise RuntimeError('step failed') from e",
        *("host-oom", "MemoryError", 1),
    ),
    "group": (
        "import asyncio\nasync def a(): 1 / 0\nasync def main():\n"
        "    async with asyncio.TaskGroup() as g: g.create_task(a())\nasyncio.run(main())",
        *("user-script-error", "ZeroDivisionError", 2),
    ),
    "group-member": (
        "raise ExceptionGroup('saving', [ValueError('a'), OSError(28, 'No space left on device')])",
        *("disk-full", "No space left", 1),
    ),
    "loader": (LOADER.format("return {}['text']"), "user-script-error", "KeyError: 'text' (in DataLoader", 4),
    "loader-segfault": (LOADER.format("ctypes.string_at(0)"), "native-crash", "Segmentation fault", 5),
    "loader-killed": (LOADER.format("os.kill(os.getpid(), 9)"), "host-oom", "Killed", 5),
    "spawn": (
        "import torch.multiprocessing as mp\ndef work(i): int('x')\nmp.start_processes(work, start_method='fork')",
        *("user-script-error", "ValueError: invalid literal", 2),
    ),
    "pool": (
        "import multiprocessing\ndef work(i): return 1 / i\nmultiprocessing.Pool(1).map(work, [0])",
        *("user-script-error", "ZeroDivisionError", 2),
    ),
    "own-server": (
        f"import socket\nsocket.create_connection(('127.0.0.1', {free_port()}))",
        *("user-script-error", "ConnectionRefusedError", 2),
    ),
    "own-reset": (
        "raise ConnectionResetError(104, 'Connection reset by peer')",
        "user-script-error",
        "reset",
        1,
    ),
    "own-keyword": ("def f(): pass\nf(logging_dir=1)", "user-script-error", "logging_dir", 2),
    "shapes": ("import torch\ntorch.nn.Linear(2, 2)(torch.ones(3))", "user-script-error", "mat1 and mat2", 2),
    "ram": ("import torch\ntorch.empty(1 << 58)", "host-oom", "allocate", 2),
    "disk": ("import torch\ntorch.save(torch.ones(9999), '/dev/full')", "disk-full", "Error", 2),
    "files": (
        "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))\n"
        "def f(): return [open('train.py') for _ in range(99)]\ntry: f()\n"
        "finally: __import__('os').closerange(60, 99)",
        *("too-many-open-files", "Too many", 3),
    ),
    "torn": (
        "import os, torch\ntorch.save(torch.ones(99), 'a.pt'); os.truncate('a.pt', 900)\ntorch.load('a.pt')",
        *("checkpoint-corrupt", "central directory", 3),
    ),
    "torn-later": (
        "import os, torch\ntorch.save(torch.ones(9999), 'a.pt'); os.truncate('a.pt', 9000)\ntorch.load('a.pt')",
        *("checkpoint-corrupt", "Error", 3),
    ),
    "empty": ("import torch\nopen('a.pt', 'w')\ntorch.load('a.pt')", "checkpoint-corrupt", "EOFError", 3),
    "torn-safetensors": (
        "import os, torch, safetensors.torch as s\ns.save_file({'a': torch.ones(99)}, 'a')\n"
        "os.truncate('a', 200); s.load_file('a')",
        *("checkpoint-corrupt", "deserializing header", 3),
    ),
    "no-dcp": (
        "import torch, torch.distributed.checkpoint as d\nd.load({'a': torch.ones(1)}, checkpoint_id='.')",
        *("checkpoint-missing", "metadata", 2),
    ),
    "no-checkpoint": (TRAINER + "trainer.train(True)", "checkpoint-missing", "No valid checkpoint", 4),
    "fixed-checkpoint": (
        "import torch\ntorch.load('/opt/ml/checkpoints/x.pt')",
        "checkpoint-missing",
        "x.pt",
        2,
    ),
    "weights-only": (
        "import argparse, torch\ntorch.save(argparse.Namespace(), 'a.pt')\ntorch.load('a.pt')",
        *("removed-api", "Weights only load failed", 3),
    ),
    "old-argument": (
        "import transformers\ntransformers.TrainingArguments(evaluation_strategy='no')",
        *("removed-api", "evaluation_strategy", 2),
    ),
    "old-import": ("from transformers import AdamW", "removed-api", "AdamW", 1),
    "old-numpy": ("import numpy\nnumpy.float", "removed-api", "float", 2),
    "old-lightning": ("import lightning\nlightning.Trainer(gpus=1)", "removed-api", "gpus", 2),
    "new-module": ("import torch.distributed._not_yet", "version-skew", "_not_yet", 1),
    "no-package": ("import not_installed", "missing-package", "not_installed", 1),
    "no-channel": ("import os\nos.environ['SM_CHANNEL_TEST']", "missing-input-channel", "SM_CHANNEL_TEST", 2),
    "no-folder": ("import os\nos.listdir('/opt/ml/input/data/absent')", "missing-input-channel", "absent", 2),
    "hf-parser": (
        "import transformers as t\nt.HfArgumentParser(t.TrainingArguments).parse_args_into_dataclasses(['--zz', '3'])",
        *("bad-hyperparameter", "--zz", 2),
    ),
    "no-rank": ("import torch\ntorch.distributed.init_process_group('gloo')", "launcher-missing", "RANK", 2),
    "no-local-rank": ("import os\nint(os.environ.get('LOCAL_RANK'))", "launcher-missing", "NoneType", 2),
    "port": (
        "import torch\nStore = torch.distributed.TCPStore\nimport socket; s = socket.create_server(('', 0))\n"
        "Store('127.0.0.1', s.getsockname()[1], 1, True)",
        *("double-launch", "already in use", 4),
    ),
    "no-leader": (
        "import datetime, torch\ntorch.distributed.init_process_group("
        f"'gloo', 'tcp://127.0.0.1:{free_port()}', datetime.timedelta(seconds=0.5), 2, 1)",
        *("rendezvous-failure", "timed out", 2),
    ),
    "no-follower": (
        "import datetime, torch\ntorch.distributed.init_process_group("
        f"'gloo', 'tcp://127.0.0.1:{free_port()}', datetime.timedelta(seconds=1), 2, 0)",
        *("rendezvous-failure", "1/2 clients", 2),
    ),
    "interface": (
        "import os, torch.distributed as d\nos.environ['GLOO_SOCKET_IFNAME'] = 'ethwe'\n"
        "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)",
        *("efa-nccl-setup", "ethwe", 3),
    ),
    "smddp": (
        "import torch.distributed as d\nd.init_process_group('smddp', store=d.HashStore(), rank=0, world_size=1)",
        *("smddp-unsupported", "Error", 2),
    ),
    "lightning-world": (
        "import os, lightning\nos.environ.update(WORLD_SIZE='4')\n"
        "lightning.fabric.plugins.environments.TorchElasticEnvironment().validate_settings(2, 1)",
        *("world-size-mismatch", "world size (4)", 3),
    ),
    "token-id": ("import torch\ntorch.nn.Embedding(2, 2)(torch.tensor(5))", "index-out-of-range", "index", 2),
    "label": (
        "import torch\ntorch.nn.functional.cross_entropy(torch.ones(1, 2), torch.tensor([5]))",
        *("index-out-of-range", "Target 5", 2),
    ),
    "gated": (HUB.format(status=401, code="GatedRepo"), "hub-auth", "gated repo", 11),
    "private": (HUB.format(status=401, code="RepoNotFound"), "hub-auth", "org/model", 11),
    "rate-limit": (HUB.format(status=429, code=""), "hub-rate-limit", "429", 11),
    "offline": (HUB.format(status=0, code=""), "no-internet", "Error", 11),
}

# These print no traceback, so only the record knows the line.
SILENT = {
    "exit": (
        "import sys\nprint('loss is NaN')\nsys.exit(3)",
        "script-exit",
        "code 3. Its last line: loss is NaN",
        3,
    ),
    "exit-137": ("import sys\nsys.exit(137)", "script-exit", "code 137", 2),
    "exit-text": ("import sys\nsys.exit('no rows')", "script-exit", "no rows", 2),
    "argparse": (
        "import argparse\nargparse.ArgumentParser().parse_args(['--epochs', '3'])",
        *("bad-hyperparameter", "unrecognized arguments: --epochs 3", 2),
    ),
    "argparse-type": (
        "import argparse\np = argparse.ArgumentParser(); p.add_argument('-n', type=int)\np.parse_args(['-n', 'x'])",
        *("bad-hyperparameter", "invalid int value", 3),
    ),
    "logged": (
        "import logging, sys\ntry: {}['k']\nexcept KeyError: logging.exception('failed')\nsys.exit(1)",
        *("user-script-error", "KeyError: 'k'", 2),
    ),
    "child": (
        "import subprocess, sys\nopen('b.py', 'w').write('import nothing')\n"
        "subprocess.run([sys.executable, 'b.py'], check=True)",
        *("missing-package", "nothing", 1),
    ),
    "silent-child": (
        "import subprocess\nsubprocess.run(['false'], check=True)",
        *("user-script-error", "exit status 1", 2),
    ),
    "segfault": ("import ctypes\ndef f(): ctypes.string_at(0)\nf()", "native-crash", "SIGSEGV", 2),
    "thread-segfault": (
        "import ctypes, threading\ndef f(): ctypes.string_at(0)\nt = threading.Thread(target=f); t.start(); t.join()",
        *("native-crash", "SIGSEGV", 2),
    ),
    "abort": ("import os\nos.abort()", "native-crash", "SIGABRT", 2),
    "terminate": (
        "import ctypes\nctypes.CDLL('libstdc++.so.6')._Znwm(ctypes.c_size_t(1 << 62))",
        *("host-oom", "bad_alloc", 2),
    ),
    "kill": ("import os\nos.kill(os.getpid(), 9)", "killed", "SIGKILL", None),
    "spawn-kill": (
        "import os, torch.multiprocessing as mp\ndef work(i): os.kill(os.getpid(), 9)\n"
        "mp.start_processes(work, start_method='fork')",
        *("killed", "SIGKILL", 3),
    ),
}

GROUP = """
import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120)); rank = dist.get_rank(); dist.barrier()
"""
DDP = GROUP + "from torch.nn.parallel import DistributedDataParallel as DDP; net = torch.nn.Linear(2, 2)\n"
# The causes of rank 0 and of rank 1; None for one that may end in any way.
TOGETHER = {
    "crash": (GROUP + "if rank: 1 / 0\ndist.barrier()", "peer-lost", "user-script-error"),
    "kill": (
        GROUP + "if rank: os.kill(os.getpid(), 9)\ndist.all_reduce(torch.ones(9))",
        "peer-lost",
        "killed",
    ),
    "store": (
        GROUP + "store = dist.distributed_c10d._get_default_store()\nif not rank: 1 / 0\nstore.get('never')",
        *("user-script-error", "peer-lost"),
    ),
    "cleanup": (
        GROUP + "if not rank: os._exit(1)\ntry: {}['k']\nfinally: dist.barrier()",
        *(None, "user-script-error"),
    ),
    "timeout": (
        GROUP
        + "pair = dist.new_group(); dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), pair)\n"
        "dist.all_reduce(torch.ones(1), group=None if rank else pair)",
        *("collective-timeout", "peer-lost"),
    ),
    "sizes": (
        GROUP + "dist.broadcast(torch.ones(1 if rank else 99), 0)\ndist.barrier()",
        None,
        "collective-mismatch",
    ),
    "unused": (
        DDP
        + "net.spare = torch.nn.Linear(1, 1); net = DDP(net)\nfor _ in range(2): net(torch.ones(2)).sum().backward()",
        *("ddp-graph-error", "ddp-graph-error"),
    ),
    "reentrant": (
        DDP + "from torch.utils.checkpoint import checkpoint as c\nclass Twice(torch.nn.Sequential):\n"
        "    def forward(self, x): return c(self[0], c(self[0], x, use_reentrant=True), use_reentrant=True)\n"
        "net = DDP(Twice(net), find_unused_parameters=True)\n"
        "net(torch.ones(2, requires_grad=True)).sum().backward()",
        *("ddp-graph-error", "ddp-graph-error"),
    ),
    "integers": (
        DDP + "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
        "net.q = torch.nn.Parameter(torch.ones(2, dtype=torch.int8), False); FSDP(net, device_id=torch.device('cpu'))",
        *("quantized-fsdp", "quantized-fsdp"),
    ),
}


@pytest.fixture(scope="module")
def provoker():
    server = Provoker("torch", "transformers.trainer", "lightning")
    yield server
    server.close()


def explained(evidence):
    return explain([evidence.output], evidence.exit_code, evidence.signal)


@pytest.mark.parametrize("name", ALONE | SILENT)
def test_one_process(provoker, tmp_path, name):
    code, cause, words, line = (ALONE | SILENT)[name]
    [evidence] = provoker.run(tmp_path, code)
    for given in (evidence, replace(evidence, record="")) if name in ALONE else (evidence,):
        found = diagnose(given)
        assert (found.cause, found.frame and found.frame.line) == (cause, line), evidence.output
        assert words in found.error
        assert found.secondary == (cause == "rendezvous-failure")
    if name in ALONE:
        assert explain([evidence.output]).cause == cause


@pytest.mark.parametrize("name", TOGETHER)
def test_two_ranks(provoker, tmp_path, name):
    code, *causes = TOGETHER[name]
    ranks = provoker.run(tmp_path, code, ranks=2)
    for evidence, cause in zip(ranks, causes, strict=True):
        if cause:
            found = diagnose(evidence)
            assert found.cause == cause, evidence.output
            assert found.secondary == (cause in ("peer-lost", "collective-timeout"))
            assert explained(evidence).cause == cause.replace("killed", "host-oom")


def test_a_full_dev_shm(tmp_path):
    (tmp_path / "train.py").write_text(
        LOADER.format("return torch.ones(1 << 20)").replace("=1)", "=1, timeout=60)")
    )
    small = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", small, "sh", sys.executable, tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert diagnose(Evidence(output=done.stderr, exit_code=done.returncode)).cause == "shm-exhausted", (
        done.stderr
    )
