"""The build scripts."""

import json
import os
import re

import pytest

from support.containers import IMAGE
from support.images import build_as, copy_of_project, in_image, run
from support.jobs import ROOT

SECRET = "hunter2-not-in-any-layer"
# It logs its calls, has the images in $HAS, and pulls if $PULLS is 0.
FAKE_DOCKER = """#!/bin/sh
echo "$1" >> "$CALLS"
case $1 in
  image) [ "$3" = "$HAS" ] ;;
  pull) exit "$PULLS" ;;
esac
"""
PINNED = re.search(r"^ARG BASE_IMAGE=(.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
LOCAL = "smrun-base:bookworm"


def layers(image):
    return json.loads(run("docker", "inspect", image).stdout)[0]["RootFS"]["Layers"]


@pytest.mark.parametrize(
    ("has", "pulls", "base", "work"),
    [
        ("", 0, PINNED, ["pull"]),
        ("", 1, LOCAL, ["pull", "mmdebstrap", "import"]),
        (PINNED, 1, PINNED, []),
        (LOCAL, 0, LOCAL, []),
    ],
)
def test_the_base_is_made_here_only_when_no_registry_has_it(tmp_path, has, pulls, base, work):
    programs = {"docker": FAKE_DOCKER, "mmdebstrap": '#!/bin/sh\necho mmdebstrap >> "$CALLS"\n'}
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    calls = tmp_path / "calls"
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": tmp_path, "CALLS": calls}

    done = run(ROOT / "docker" / "base-image", env=env | {"HAS": has, "PULLS": pulls})

    assert done.stdout == f"{base}\n"
    assert [call for call in calls.read_text().split() if call != "image"] == work
    assert ("mmdebstrap" in done.stderr) == (base == LOCAL)


@pytest.mark.parametrize(("name", "value"), [("STACK", "cu11"), ("EFA", "1"), ("COMPAT", "yes")])
def test_a_bad_setting_is_named(name, value):
    done = run(ROOT / "docker" / "build", env={name: value}, check=False)
    assert done.returncode == 1
    assert f"{name} is '{value}'. Choose" in done.stderr


@pytest.mark.parametrize("stack", ["cu128", "cu130"])
def test_the_layers_share_out_every_line_of_the_lock(tmp_path, stack):
    run(ROOT / "docker" / "steps" / "split-lock", ROOT / "constraints", stack, tmp_path)
    parts = {path.stem: path.read_text().splitlines() for path in tmp_path.iterdir()}
    assert parts.pop("uv")[0].startswith("uv==")
    lock = (ROOT / "constraints" / f"{stack}.txt").read_text().splitlines()
    assert sorted(line for part in parts.values() for line in part) == sorted(
        line for line in lock if not line.startswith("#")
    )
    assert all(parts.values())


@pytest.mark.docker
@pytest.mark.full
def test_a_change_to_our_code_adds_one_small_layer_and_no_secret(tmp_path, new_image):
    project = copy_of_project(tmp_path / "project")
    with (project / "entrypoint" / "smrun" / "__init__.py").open("a") as file:
        file.write(f"CHANGED = {new_image!r}\n")

    build_as(new_image, root=project, no_proxy=SECRET)

    assert layers(new_image)[:-1] == layers(IMAGE)[:-1]
    changed = in_image("/opt/smrun/bin/python", "-c", "import smrun; print(smrun.CHANGED)", image=new_image)
    assert changed.stdout.strip() == new_image
    sizes = run("docker", "history", "--human=false", "--format", "{{.Size}}", new_image).stdout.split()
    assert next(size for size in map(int, sizes) if size) < 10e6
    assert SECRET not in run("docker", "history", "--no-trunc", new_image).stdout
    assert SECRET not in run("docker", "inspect", new_image).stdout
    folders = ("/etc", "/opt/smrun", "/root", "/run", "/tmp", "/var")
    assert in_image("grep", "-rlsF", SECRET, *folders, image=new_image, check=False).stdout == ""
