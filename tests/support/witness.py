"""Shows from outside whether the ranks of an unchanged script trained one model, each on data of its own."""

import json

# smrun's start-up hook runs the sitecustomize that it hides, in every rank.
_SITECUSTOMIZE = """
import os

if "RANK" in os.environ:
    import hashlib
    import json

    import torch
    from torch.optim import optimizer as hooks

    seen = {"steps": 0}

    def digest(tensors):
        whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
        sums = [t.detach().double().abs().sum().item() for t in whole]
        return hashlib.sha256(repr(sums).encode()).hexdigest()

    def weights(optimizer):
        return [weight for group in optimizer.param_groups for weight in group["params"]]

    def before_forward(module, inputs):
        if isinstance(module, (torch.nn.Embedding, torch.nn.Linear)):
            seen["data"] = repr(inputs[0].tolist())
            first_forward.remove()

    def before_step(optimizer, *_):
        if "first" not in seen:
            seen["first"] = digest(weights(optimizer))

    def after_step(optimizer, *_):
        sharded = any(hasattr(weight, "full_tensor") for weight in weights(optimizer))
        seen.update(last=digest(weights(optimizer)), steps=seen["steps"] + 1, sharded=sharded)
        with open(os.path.join(os.path.dirname(__file__), os.environ["RANK"] + ".json"), "w") as file:
            json.dump(seen, file)

    first_forward = torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    hooks.register_optimizer_step_pre_hook(before_step)
    hooks.register_optimizer_step_post_hook(after_step)
"""


class Witness:
    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self.env = {"PYTHONPATH": str(folder)}

    @property
    def ranks(self):
        return [json.loads(path.read_text()) for path in sorted(self._folder.glob("*.json"))]

    def assert_trained_together(self, *, ranks, steps):
        seen = self.ranks
        assert [rank["steps"] for rank in seen] == [steps] * ranks
        assert len({rank["data"] for rank in seen}) == ranks, "ranks saw the same data"
        assert len({rank["last"] for rank in seen}) == 1, "ranks ended with different weights"
        assert seen[0]["first"] != seen[0]["last"], "the weights did not change"
