import pytest
from support.two_shells import both_ways


def test_instances_return_to_the_notebooks_untouched_class(tmp_path):
    setup = "class C:\n k = 1\n def f(self): return self.k + n\nn = 10; method = C.f"
    cell = "C.k = 5; n = 0\nclass D(C): pass\nc, d = C(), D()"
    after = "type(c) is C, isinstance(d, C), C.f is method, c.f(), 'D' in globals()"
    outcome = both_ways(tmp_path, setup, cell, outputs=["c", "d"], after=after)
    assert outcome.after == "(True, True, True, 11, False)"


def test_function_sees_the_notebooks_globals_and_keeps_its_source(tmp_path):
    after = "import inspect; f(), n, inspect.getsource(f)"
    outcome = both_ways(tmp_path, "n = 1", "n = 2\ndef f(): return n", outputs=["f"], after=after)
    assert outcome.after == repr((1, 1, "def f(): return n\n"))


def test_trained_model_returns_with_its_optimizer_and_no_random_state(device, tmp_path):
    setup = (
        f"import torch; net = torch.nn.Linear(1, 1, device='{device}'); old = net\n"
        "opt = torch.optim.SGD(net.parameters(), lr=1); rng = torch.get_rng_state()"
    )
    cell = "torch.rand(1); net.bias.sum().backward(); opt.step()"
    after = (
        "opt.param_groups[0]['params'][1] is net.bias, round((old.bias - net.bias).item()), "
        "net.bias.device.type, torch.equal(rng, torch.get_rng_state())"
    )
    outcome = both_ways(tmp_path, setup, cell, outputs=["net", "opt"], after=after)
    assert outcome.after == repr((True, 1, device, True))


def test_what_stayed_behind_is_put_back(tmp_path):
    setup = "box = {'log': open('log', 'w')}; log = box['log']"
    after = "box['log'] is log, box['n']"
    outcome = both_ways(tmp_path, setup, "box['n'] = 1", outputs=["box"], after=after)
    assert outcome.after == "(True, 1)"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("y = 1", "-o names `x`, which the cell did not define"),
        ("x = (i for i in [1])", "`x` is a generator"),
        ("x = [(i for i in [1])]", "`x` holds a generator"),
    ],
)
def test_bad_output_is_named(cell, message, tmp_path):
    assert both_ways(tmp_path, [], cell, outputs=["x"]).there.startswith(f"StateError: {message}")
