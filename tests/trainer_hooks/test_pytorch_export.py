"""What is saved or exported in the middle of a measured epoch is what it would be without us."""

import copy
import io
import pickle

import pytest

from recorders import measurement
from tests.support import python
from tests.trainer_hooks import harness
from trainer_hooks.pytorch import measure

torch = pytest.importorskip("torch")

WITHOUT_THE_PACKAGE = """
import pickle, sys, torch
sys.modules["trainer_hooks"] = sys.modules["recorders"] = None
saved = pickle.load(open("checkpoint", "rb"))
assert type(saved["loader"]) is torch.utils.data.DataLoader and len(saved["loader"]) == 3
assert saved["model"](torch.ones(2)).shape == saved["average"](torch.ones(2)).shape == (1,)
"""


def train(after_each_step):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = measure(torch.utils.data.DataLoader(torch.ones(3, 2)), optimizer, model, run="job")
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
        after_each_step(model, loader)
    measurement.shutdown()
    assert harness.summary().kept_steps == 3
    return model


@pytest.mark.slow
def test_a_pickled_loader_and_model_load_where_the_package_is_not_installed():
    def save(model, loader):
        with open("checkpoint", "wb") as file:
            pickle.dump({"loader": loader, "model": model, "average": copy.deepcopy(model)}, file)

    train(save)
    result = python(WITHOUT_THE_PACKAGE)
    assert result.returncode == 0, result.stderr


def test_a_pickled_loader_keeps_step_and_log_where_the_package_is_installed():
    def reload(model, loader):
        restored = pickle.loads(pickle.dumps(loader))
        restored.log(loss=1.0)
        assert restored.step is None and isinstance(restored, torch.utils.data.DataLoader)

    train(reload)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "export",
    [
        torch.jit.script,
        lambda model: torch.jit.script(copy.deepcopy(model)),
        lambda model: torch.export.export(model, (torch.ones(2),)).module(),
        lambda model: torch.compile(model, fullgraph=True, backend="eager"),
        torch.fx.symbolic_trace,
    ],
    ids=["script", "script a copy", "export", "compile", "fx"],
)
def test_a_model_can_be_exported_in_the_middle_of_an_epoch(export):
    def check(model, loader):
        with torch.no_grad():
            assert export(model)(torch.ones(2)) == model(torch.ones(2))

    train(check)


def test_the_users_own_hooks_are_copied_and_can_be_removed():
    calls = []

    def check(model, loader):
        handle = model.register_forward_hook(lambda *_: calls.append(1))
        twin = copy.deepcopy(model)
        handle.remove()
        assert (len(twin._forward_hooks), len(twin._forward_pre_hooks)) == (1, 0)
        twin(torch.ones(2))

    model = train(check)
    assert len(calls) == 3 and not vars(model._forward_hooks) and not vars(model._forward_pre_hooks)


class Config(dict):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.setdefault(name, Config())


def test_saving_a_dictionary_that_makes_up_attributes_does_not_change_it():
    config = Config(rate=1)
    train(lambda *_: torch.save(config, io.BytesIO()))
    assert config == {"rate": 1}
