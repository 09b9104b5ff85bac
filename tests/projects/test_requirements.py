"""Old pins as public projects have them, installed from tiny stand-ins on loopback."""

from support.packages import Environment, index, isolated_variables, wheel


def install(folder, releases, stack, requirements):
    for release in releases:
        wheel(folder / "index", *release.split())
    with index(folder / "index") as url:
        env = Environment(folder, isolated_variables(folder, url))
        env.add("--index-url", url, *stack)
        return env.install(requirements)


def test_the_log_names_the_pin_that_replaces_torch(tmp_path, capfd):
    releases = ["torch 2.4.1", "torch 2.14.1", "bitsandbytes 0.43.1 torch", "bitsandbytes 0.50.2 torch"]
    moved = install(tmp_path, releases, ["torch", "bitsandbytes"], "bitsandbytes==0.43.1")
    assert moved["torch"] == "2.4.1"
    lines = capfd.readouterr().out.splitlines()
    assert any("bitsandbytes 0.43.1" in line and "torch<2.5" in line for line in lines), lines


def test_an_old_lightning_gets_the_fastapi_of_its_day(tmp_path):
    """The first releases of fastapi do not bound pydantic, and do not import beside a current one."""
    releases = [
        *("lightning 2.0.0 fastapi<0.89 pydantic<3", "lightning 2.6.6"),
        *("fastapi 0.1.17 pydantic", "fastapi 0.88.0 pydantic<2", "fastapi 0.168.4 pydantic>=2"),
        *("pydantic 1.10.27", "pydantic 2.14.4"),
        *("sagemaker 2.150.0", "sagemaker 3.32.0 pydantic>=2"),
    ]
    moved = install(tmp_path, releases, ["lightning", "fastapi"], "lightning==2.0.0\nsagemaker")
    assert (moved["fastapi"], moved["pydantic"]) == ("0.88.0", "1.10.27")


def test_an_old_deepspeed_takes_torch_back_to_one_that_it_can_import(tmp_path):
    releases = ["torch 2.3.1", "torch 2.14.1", "deepspeed 0.14.0 torch", "deepspeed 0.20.3 torch"]
    moved = install(tmp_path, releases, ["torch", "deepspeed"], "deepspeed==0.14.0")
    assert moved == {"deepspeed": "0.14.0", "torch": "2.3.1"}
