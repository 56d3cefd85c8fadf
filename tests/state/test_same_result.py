"""Each cell must give the same result in the worker as in the notebook, with no warning."""

import pytest
from support.two_shells import both_ways

IMPORTS = "import copy, os, sys, numpy as np, pandas as pd, torch\nfrom torch import nn"
TRAIN = "opt.zero_grad(); net(torch.ones(2)).sum().backward(); opt.step()\n"
NET = "net = nn.Linear(2, 2); opt = torch.optim.Adam(net.parameters(), lr=0.1)\n"

PYTHON = {
    "rebound global": ("k = 1\ndef f(): return g()\ndef g(): return k", "k = 5; f()"),
    "global statement": ("step = 0\ndef tick():\n global step; step += 1", "tick(); step"),
    "shared closure": (
        "def make():\n n = 0\n def up():\n  nonlocal n; n += 1\n return up, lambda: n\n"
        "up, get = make(); up()",
        "up(); get()",
    ),
    "lru_cache": (
        "import functools\n@functools.lru_cache(7)\ndef f(n): return n and n + f(n - 1)",
        "f(4), f.cache_parameters()",
    ),
    "what a cache remembers": (
        "import functools as ft, random\n"
        "draw = lambda *args, **kwargs: random.random()\n"
        "fs = [ft.cache(draw), ft.lru_cache(4)(draw), ft.lru_cache(4, typed=True)(draw)]\n"
        "use = lambda: [(f(), f(1), f((1, 2), 3), f(1, k=2, j=3)) for f in fs]\n"
        "first = use()",
        "use() == first, [f(5) for f in fs], fs[0].__wrapped__ is draw",
    ),
    "cache in its own closure": (
        "import functools, random\ndef make():\n @functools.cache\n"
        " def f(n): return n and random.random() + f(n - 1)\n return f\nf = make(); first = f(2)",
        "f(2) == first, f(3)",
    ),
    "cached object that cannot move": (
        "import functools\n@functools.cache\ndef f(): return (i for i in [1])\nf()",
        "list(f())",
    ),
    "ids": (
        "a, b = [], torch.ones(1); d = {0: 1, id(b): 2}; s = {id(a)}; ids = [id(b)]; n = id(a)",
        "d[id(b)], list(d.values()), id(a) in s, ids == [id(b)], n == id(a)",
    ),
    "source and label": (
        "import inspect\ndef f():\n    return 1  # why",
        "from nbcuda.state.notebook import Cells\n"
        "inspect.getsource(f), Cells.of(get_ipython()).numbers[f.__code__.co_filename]",
    ),
    "dataclass and enum": (
        "import dataclasses as d, enum\nclass E(enum.Enum): A = 1\n"
        "@d.dataclass\nclass C:\n e: E\n xs: list = d.field(default_factory=list)\nc = C(E.A)",
        "isinstance(c, C), c.e is E.A, d.replace(c), C(1), d.fields(C)[0].default is d.MISSING",
    ),
    "named tuple, slots": (
        "from typing import NamedTuple\nclass P(NamedTuple): x: int\n"
        "class S:\n __slots__ = ('a',)\ns = S(); s.a = P(1)",
        "s.a._replace(x=2), hasattr(s, '__dict__')",
    ),
    "pickling in the cell": (
        "import pickle\nclass C: pass\nc = C()",
        "type(pickle.loads(pickle.dumps(c))).__name__",
    ),
    "setstate reads a global": (
        "table = {'a': 1}\nclass C:\n def __setstate__(self, s): self.a = table['a']\n"
        "c = C(); c.a = 1",
        "c.a",
    ),
    "subclass hook": (
        "seen = []\nclass B:\n def __init_subclass__(cls, k): cls.k = k; seen.append(k)\n"
        "class C(B, k=1): pass",
        "class D(C, k=2): pass\nC.k, seen",
    ),
    "exception": (
        "class E(Exception):\n def __init__(self, a, b): super().__init__(a); self.b = b\n"
        "e = E(1, 2)",
        "e.args, e.b",
    ),
    "delegating wrapper": (
        "class W:\n def __getattr__(self, n): return getattr(self.inner, n)\n"
        "w = W(); w.inner = 'a'",
        "w.upper()",
    ),
    "attribute dict": ("class D(dict): pass\nd = D(a=1); d.__dict__ = d", "d.b = 2; d.a, dict(d)"),
    "weak references": (
        "import weakref\nclass C: pass\nc = C(); r = weakref.ref(c); p = weakref.proxy(c)",
        "c.x = 1; r() is c, p.x",
    ),
    "lock and file": (
        "import threading; lock = threading.Lock()\n"
        "with open('a', 'w') as f: f.write('1\\n2\\n')\nf = open('a'); f.readline()",
        "with lock: line = f.readline()\nline",
    ),
    "random state": (
        "import random; from random import shuffle; from numpy.random import rand\n"
        "g = torch.Generator().manual_seed(1); random.random(); np.random.seed(1); torch.rand(1)",
        "xs = list(range(9)); shuffle(xs)\n"
        "xs, random.random(), rand(), np.random.rand(), torch.rand(2), torch.rand(2, generator=g)",
    ),
    "surroundings": (
        "os.mkdir('d'); os.chdir('d'); os.environ['A'] = 'b'; sys.path.append('x')",
        "os.getcwd(), os.environ['A'], sys.path[-1]",
    ),
    "library options": (
        "import warnings, logging; warnings.simplefilter('error'); logging.root.setLevel(10)\n"
        "np.set_printoptions(precision=2); pd.set_option('display.max_rows', 7)",
        "warnings.filters[0], logging.root.level, str(np.ones(1) / 3), pd.options.display.max_rows",
    ),
    "submodule": ("import xml.dom.minidom", "xml.dom.minidom.Node.TEXT_NODE"),
    "future import": ("from __future__ import annotations", "def f(x: nope): pass\nf.__name__"),
    "patched function": (
        "import functools, torch.nn.functional as F\nold = F.relu\n"
        "F.relu = functools.wraps(old)(lambda x, inplace=False: old(x) + 1)",
        "nn.ReLU()(torch.zeros(1))",
    ),
    "patched builtin": (
        "import math; old = math.exp; math.exp = lambda x: old(x) + 1",
        "math.exp(0)",
    ),
    "patched in a function": (
        "def change(cls): cls.forward = lambda self, x: 7\nchange(nn.Tanh)",
        "nn.Tanh()(0)",
    ),
    "patched by setattr": ("setattr(torch.Tensor, 'two', lambda self: 2)", "torch.ones(1).two()"),
    "patched by computed names": (
        "def change(cls):\n for name in dir(cls):\n"
        "  if name.startswith('forw'): setattr(cls, name, lambda self, x: 7)\nchange(nn.Tanh)",
        "nn.Tanh()(0)",
    ),
    "patched by mock": (
        "from unittest import mock; import json\nmock.patch('json.dumps', lambda x: 7).start()",
        "json.dumps(1)",
    ),
    "notebook Triton kernel": (
        "import triton, triton.language as tl\n"
        "@triton.jit\ndef k(p, N: tl.constexpr): tl.store(p, N)",
        "k.src, k.cache_key",
    ),
    "patched constant": ("import string; string.digits = 'x'", "string.digits"),
    "own module's data": (
        "open('config.py', 'w').write('N = 1; seen = []\\ndef f(): return N, seen')\n"
        "sys.path.insert(0, '.'); import config; config.N = 2; config.seen.append(3); f = config.f",
        "f()",
    ),
    "names in strings": (
        "x = 2; y = 3; z = 4; df = pd.DataFrame({'a': [1, 5]})",
        "%time t = y\nout = !echo {z}\nt, out, len(df.query('a > @x'))",
    ),
    "computed names": ("x1 = 1; y = 2; e = 'y + 1'", "globals()[f'x{1}'], eval(e)"),
    "own magic": (
        "from IPython.core.magic import register_line_magic\n"
        "@register_line_magic\ndef twice(line): return line * 2",
        "%twice ab",
    ),
    "await": ("async def f(): return k\nk = 3", "await f()"),
    "history": ("40 + 2", "_ + 1"),
    "buried generator": (
        "class C: pass\nc = C(); c.n = 1; c.g = enumerate(i for i in [1]); c.out = open('o', 'w')",
        "c.n",
    ),
    "generator mentioned": ("g = (i for i in [1])", "'g'.upper()"),
    "generator overwritten": ("g = (i for i in [1])", "for _ in [1]: g = 2\ng"),
    "mentioned, and fails to load": (
        "class C:\n def __reduce__(self): return int, ('x',)\nc = C(); n = 1",
        "'c'.upper(), n",
    ),
}

TORCH = {
    "optimizer and scheduler": (
        NET + "sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda e: 0.5**e)\n" + TRAIN,
        "sched.step()\n" + TRAIN + "net.weight",
    ),
    "gradients and hooks": (
        NET + "log = []; net.weight.register_hook(lambda g: g * 2)\n"
        "net.bias.register_post_accumulate_grad_hook(lambda p: log.append('acc'))\n"
        "opt.register_step_post_hook(lambda *a: log.append('step'))\n" + TRAIN,
        "before = net.weight.grad.clone()\n" + TRAIN + "before, net.weight.grad, log",
    ),
    "tied weights, old weight_norm": (
        "a = nn.Linear(2, 2); b = nn.Linear(2, 2); b.bias = a.bias; nn.utils.weight_norm(a)",
        "a.bias.data += 1; a.weight_g.data += 1; b.bias, a(torch.ones(2)).tolist()",
    ),
    "own module's tensor and registry": (
        "open('mine.py', 'w').write('import torch; t = torch.zeros(1); table = {}')\n"
        "sys.path.insert(0, '.'); import mine; mine.t.add_(1); mine.table['f'] = lambda: 2",
        "mine.t, mine.table['f']()",
    ),
    "new hook": (
        NET + "net.register_forward_hook(lambda m, i, o: o + 1)",
        "net.register_forward_hook(lambda m, i, o: o * 2); net(torch.ones(2))",
    ),
    "global hook": (
        "nn.modules.module.register_module_forward_hook(lambda m, i, o: 5)",
        "nn.Identity()(1)",
    ),
    "views": (
        "t = torch.zeros(2, 3); row = t[1]; bits = t.view(torch.int32)\n"
        "a = np.zeros((3, 3)); back = a[::-1, 1]",
        "row += 1; back[0] = 4; t, bits, a",
    ),
    "from_numpy": (
        "a = np.zeros(6); t = torch.from_numpy(a[2:]); u = torch.zeros(3); b = u[1:].numpy()",
        "t += 1; b += 2; a, u",
    ),
    "resize": ("t = torch.ones(2); e = torch.empty(0)", "t.resize_(99).shape, e.resize_(3).shape"),
    "copy on write": (
        "df = pd.DataFrame({'a': [1, 2], 's': ['x', 'y']}); column = df['a']",
        "column.iloc[0] = 9; df, column",
    ),
    "kinds of tensor": (
        "e = torch.eye(2)\nts = [e.to_sparse(), e.to_sparse_csr(), e.bfloat16(), e.to('meta'),\n"
        " torch.quantize_per_tensor(e, 0.1, 0, torch.qint8), (e * 1j).conj(), e.expand(2, 2, 2),\n"
        " torch.nested.nested_tensor([e, e[:1]]), nn.Parameter(e, False), e.to(torch.uint16),\n"
        " torch.nested.nested_tensor([e, e[:1]], layout=torch.jagged)]",
        "ts[:-1], ts[-1].values()",
    ),
    "subclass": (
        "class T(torch.Tensor): pass\nt = torch.ones(1).as_subclass(T); t.tag = 'a'",
        "t + 1, t.tag",
    ),
    "inference tensor": ("with torch.inference_mode(): t = torch.ones(1)", "t.is_inference()"),
    "non-leaf value": (NET + "y = net(torch.ones(2))", "y += 1; y.tolist(), y.is_leaf"),
    "lazy module": ("net = nn.LazyLinear(2)", "net(torch.ones(3))"),
    "parametrized": (
        NET + "nn.utils.parametrizations.weight_norm(net); opt = torch.optim.SGD(net.parameters())",
        TRAIN + "net.weight",
    ),
    "autograd function": (
        "class F(torch.autograd.Function):\n forward = staticmethod(lambda c, x: x + 1)\n"
        " backward = staticmethod(lambda c, g: g * 3)\nx = torch.ones(1, requires_grad=True)",
        "F.apply(x).backward(); x.grad",
    ),
    "scripted function": (
        "from typing import List\ndef pick(x: torch.Tensor, i: List[int]): return x[i[0]]\n"
        "@torch.jit.script\ndef f(x: torch.Tensor): return pick(x, [5])",
        "try: f(torch.ones(2))\nexcept RuntimeError as e: text = str(e)\ntext",
    ),
    "scripted, helper redefined": (
        "def g(x): return x + 1\n@torch.jit.script\ndef f(x): return g(x)\ndef g(x): return x + 2",
        "f(torch.ones(1))",
    ),
    "scripting in the cell": (
        "from typing import List\ndef f(x: List[int]) -> int: return x[0]",
        "torch.jit.script(f)([3])",
    ),
    "scripted module with optimizer": (
        "net = torch.jit.script(nn.Sequential(nn.Linear(2, 2)))\n"
        "opt = torch.optim.SGD(net.parameters(), lr=1)",
        TRAIN + "net(torch.ones(2)).tolist()",
    ),
    "traced": ("f = torch.jit.trace(lambda x: x * 2, torch.ones(1))", "f(torch.ones(2))"),
    "compiled": (
        "f = torch.compile(lambda x: x + k, backend='eager'); k = 1\n"
        "net = torch.compile(nn.Linear(1, 1), backend='eager')",
        "k = 2; f(torch.ones(1)), net(torch.ones(1)).item()",
    ),
    "custom operator": (
        "@torch.library.custom_op('my::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor: return x * k\nk = 2\n"
        "twice.register_fake(lambda x: x.new_empty(7))\n"
        "twice.register_autograd(lambda c, g: g * 5)",
        "x = torch.ones(1, requires_grad=True); y = torch.ops.my.twice(x); y.backward()\n"
        "y.item(), x.grad, torch.ops.my.twice(torch.ones(1, device='meta'))",
    ),
    "loader with workers": (
        "class D(torch.utils.data.Dataset):\n __len__ = lambda self: 6\n"
        " def __getitem__(self, i): return i * k\nk = 2\n"
        "dl = torch.utils.data.DataLoader(D(), 2, True, num_workers=1, collate_fn=lambda b: b)",
        "list(dl)",
    ),
    "persistent workers": (
        "dl = torch.utils.data.DataLoader(range(9), 3, True, num_workers=1,\n"
        " persistent_workers=True)\nlist(dl)",
        "batches = list(dl); dl._iterator._shutdown_workers(); batches",
    ),
    "torch settings": (
        "torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False)\n"
        "torch.set_num_threads(1); torch.set_float32_matmul_precision('medium')\n"
        "torch.set_printoptions(precision=1); torch.backends.cudnn.benchmark = True\n"
        "torch.use_deterministic_algorithms(True, warn_only=True)\n"
        "torch.set_default_device('meta')",
        "torch.ones(1), torch.is_grad_enabled(), torch.get_num_threads(), "
        "torch.get_float32_matmul_precision(), str(torch.rand(1, device='cpu')), "
        "torch.backends.cudnn.benchmark, torch.is_deterministic_algorithms_warn_only_enabled()",
    ),
    "pending CUDA seed": (
        "torch.cuda.manual_seed_all(7)",
        "torch.cuda.initial_seed() if torch.cuda.is_available() else "
        "torch.cuda._lazy_seed_tracker.manual_seed_all_cb[0].__closure__[0].cell_contents",
    ),
}
CASES = PYTHON | TORCH


def assert_same(outcome):
    assert "Error: " not in outcome.here.partition("\\n")[0][:40]
    assert outcome.there == outcome.here
    assert outcome.warnings == []


@pytest.mark.parametrize("case", CASES)
def test_cell_gives_the_notebooks_result(case, tmp_path):
    setup, cell = CASES[case]
    if "triton" in setup:
        pytest.importorskip("triton")
    assert_same(both_ways(tmp_path, [IMPORTS, setup], cell))


def test_tensors_arrive_on_their_device_with_its_random_state(device, tmp_path):
    setup = f"t = torch.rand(5_000_000, device='{device}'); tail = t[-2:]"
    cell = "tail += 1; t[:2], t[-2:], t.double().sum(), torch.rand_like(tail)"
    assert_same(both_ways(tmp_path, [IMPORTS, setup], cell))


def test_transformers_model_tokenizer_and_trainer(tmp_path):
    setup = """
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer
from transformers import Trainer, TrainingArguments
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
tokenizer = BertTokenizer(vocab={word: i for i, word in enumerate(words)})
config = BertConfig(vocab_size=7, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
model = BertForSequenceClassification(config)
batch = tokenizer(["a b"], return_tensors="pt")
model(**batch, output_hidden_states=True)
arguments = TrainingArguments("out", max_steps=2, save_strategy="no", report_to=[], use_cpu=True)
trainer = Trainer(model, arguments, train_dataset=[{**tokenizer("a b"), "label": 1}] * 4)
trainer.train()
"""
    cell = (
        "trainer.train().training_loss, tokenizer('b a'), "
        "model(**batch, output_hidden_states=True).hidden_states[-1].tolist()"
    )
    assert_same(both_ways(tmp_path, setup, cell))


def test_lightning_module_and_trainer(tmp_path):
    setup = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(width, 1)
    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).sum())
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
net = Net(2)
loader = torch.utils.data.DataLoader(torch.rand(4, 2), shuffle=True)
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False)
trainer.fit(net, loader)
"""
    cell = (
        "trainer.fit_loop.max_epochs = 2; trainer.fit(net, loader); net.hparams, net.layer.weight"
    )
    assert_same(both_ways(tmp_path, [IMPORTS, setup], cell))
