"""What counts in a function's fingerprint, wherever the function was defined."""

import importlib
import itertools
import json
import os
import pickle
import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

import pytest

from nawah_lib.runs import code
from nawah_lib.runs.code import fingerprint_function, fingerprint_notebook
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import expand, resolve
from nawah_lib.runs.functions import FunctionPrint

SOURCE = '''
import enum, functools, math, numpy, re, torch, types
from dataclasses import dataclass

RATE = 0.25
WORDS = {"stop": {"the", "a", "of", "in"}, "sizes": [1, (2, 3)]}
PATTERN = re.compile("[a-z]+")
UNUSED = 1
WEIGHTS = numpy.array([25.0, 1.0])
CONFIG = types.SimpleNamespace(rate=26, unused=1, tensor=torch.tensor([27]).half())

class Kind(enum.Enum):
    WORD = 10

class Base:
    def shift(self):
        return 11

class Scale(Base):
    """Scales."""
    factor = 12

    def __call__(self, x):
        return super().shift() + self.factor * x + self.bias + self.make()

    @property
    def bias(self):
        return 13

    @staticmethod
    def make():
        return 14

@dataclass
class Options:
    width: int = 15

OPTIONS = Options(width=16)

@functools.cache
def cached(x):
    return x * 17

def even(n):
    return n == 0 or odd(n - 1)

def odd(n):
    return n != 0 and even(n - 1)

def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **options):
        return 2 * function(*args, **options)
    return wrapper

unused, pick = (lambda x: x + 18), (lambda x: x + 19)

def make(offset):
    @twice
    def mask(x, power=20, *, floor=21):
        """Mask."""
        x += WEIGHTS.sum() + CONFIG.rate + float(CONFIG.tensor)
        if x in {"u", "v", "w"}:
            x = 0
        parts = [Scale()(x), cached(x), even(4), pick(x), Kind.WORD.value, len(repr(OPTIONS))]
        parts += [len(WORDS), len(PATTERN.findall("a"))]
        return math.sqrt(sum(p * RATE for p in parts)) + offset
    return mask

function = functools.partial(make(22), 23, floor=24)
'''
COUNTS = [
    *((str(number), "99") for number in (0.25, *range(10, 18), *range(19, 28))),
    ('"of"', '"to"'),
    ("(2, 3)", "(2, 3.0)"),
    ("[a-z]", "[a-y]"),
    ("n != 0", "n > 0"),
    ("2 * function", "3 * function"),
    ("math.sqrt", "math.exp"),
    ("+ offset", "- offset"),
    ("        parts =", "            parts ="),
]
DOES_NOT_COUNT = [
    ('"""Scales."""', '"""Other."""'),
    ("\nRATE", "\n\n\n# Moves all the lines\nRATE"),
    ("UNUSED = 1", "UNUSED = 2"),
    ("x + 18", "x + 99"),
    ("unused=1", "unused=2"),
]
_numbers = itertools.count()


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = []

    def load(source, name=""):
        names.append(name or f"users_module_{next(_numbers)}")
        (tmp_path / f"{names[-1]}.py").write_text(source)
        sys.modules.pop(names[-1], None)
        importlib.invalidate_caches()
        return vars(importlib.import_module(names[-1]))

    yield load
    for name in names:
        sys.modules.pop(name, None)


def in_a_cell(source, namespace=None):
    """Define things as IPython does: in `__main__`, one statement at a time, from its cache."""
    from IPython.core.compilerop import CachingCompiler

    compiler, namespace = CachingCompiler(), namespace or {"__name__": "__main__"}
    name = compiler.cache(source, next(_numbers))
    tree = compiler.ast_parse(source, name)
    for statement in tree.body:
        exec(compiler(type(tree)([statement], []), name, "exec"), namespace)
    return namespace


def without_source(source):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace


@pytest.fixture(params=["module", "cell", "no source"])
def printed(request, imported):
    define = {"module": imported, "cell": in_a_cell, "no source": without_source}[request.param]
    return lambda source: fingerprint_function(define(source)["function"])


def test_all_that_a_function_names_counts(printed):
    edited = [SOURCE.replace(old, new) for old, new in COUNTS]
    prints = [printed(source) for source in (SOURCE, *edited)]
    same = [change for change, one in zip(COUNTS, prints[1:], strict=True) if one == prints[0]]
    assert not same


def test_what_a_function_does_not_name_does_not_count(printed):
    for old, new in DOES_NOT_COUNT:
        assert old in SOURCE
        assert printed(SOURCE.replace(old, new)) == printed(SOURCE), (old, new)


def test_a_function_is_the_same_in_a_cell_a_module_and_any_process(imported, tmp_path):
    script = tmp_path / "script.py"
    tail = "import nawah_lib.runs.code as c; print(c.fingerprint_function(function))"
    script.write_text(SOURCE + tail)
    prints = {fingerprint_function(one(SOURCE)["function"]) for one in (imported, in_a_cell)}
    for seed in "1":  # It decides the order of sets.
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        prints.add(subprocess.check_output([sys.executable, script], env=environment, text=True))
    assert len({one.strip() for one in prints}) == 1


def test_calling_or_copying_changes_nothing(imported):
    defined = imported(SOURCE)
    before = fingerprint_function(defined["function"])
    defined["function"]()
    pickle.dumps([defined["Scale"](), defined["OPTIONS"]])
    assert fingerprint_function(defined["function"]) == before


def test_training_with_classes_of_torch_and_transformers_changes_nothing():
    source = """
import torch, transformers

class Model(transformers.BertForMaskedLM):
    _SCALE = 2
    def forward(self, ids):
        return self._SCALE * super().forward(ids).logits

class Descent(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self): ...

def function():
    sizes = {"hidden_size": 2, "num_attention_heads": 1, "intermediate_size": 2}
    model = Model(transformers.BertConfig(vocab_size=4, num_hidden_layers=1, **sizes))
    Descent(model.parameters(), {}).step()
"""
    function = in_a_cell(source)["function"]
    before = fingerprint_function(function)
    function()
    assert fingerprint_function(function) == before
    for old, new in [("_SCALE = 2", "_SCALE = 3"), ("no_grad", "enable_grad")]:
        assert fingerprint_function(in_a_cell(source.replace(old, new))["function"]) != before


def test_a_file_edited_after_its_import_counts_as_the_code_that_runs(imported, tmp_path):
    source = "def function(x):\n    return x + 1\n"
    function = imported(source, "edited")["function"]
    before = fingerprint_function(function)
    (tmp_path / "edited.py").write_text(f"# A comment\n\n{source}")
    assert fingerprint_function(function) == before
    changed = source.replace("+", "-")
    (tmp_path / "edited.py").write_text(changed)
    assert fingerprint_function(function) != fingerprint_function(imported(changed)["function"])


@pytest.mark.parametrize(
    "source",
    [
        "import helpers\ndef function(): return helpers.used()",
        "def function():\n    import helpers\n    return helpers.used()",
        "def function():\n    from helpers import used\n    return used()",
    ],
)
def test_what_it_takes_from_a_users_module_counts(imported, source):
    def printed(used, unused):
        imported(f"A, B = {used}, {unused}\ndef used(): return A\ndef other(): return B", "helpers")
        del sys.modules["helpers"]
        return fingerprint_function(in_a_cell(source)["function"])

    assert printed(1, 1) == printed(1, 2) != printed(2, 1)


def test_an_object_that_is_called_counts_with_its_attributes():
    source = "class Mask:\n def __init__(self, rate): self.rate = rate\n def __call__(self): ..."
    mask = in_a_cell(source)["Mask"]
    for as_function in (lambda one: one, lambda one: one.__call__, partial):
        first, again, other = (fingerprint_function(as_function(mask(r))) for r in (1, 1, 2))
        assert first == again != other


def test_functions_of_libraries_count_by_name(monkeypatch):
    functions = [resolve, expand, json.dumps, json.loads, len, max, dict, partial(resolve, "a")]
    prints = list(map(fingerprint_function, functions))
    assert len(set(prints)) == len(functions)
    monkeypatch.setattr(resolve, "__code__", expand.__code__)
    assert fingerprint_function(resolve) == prints[0]


def test_what_cannot_be_hashed_never_counts_as_the_same():
    function = in_a_cell("rates = (n for n in [1])\ndef function(): return next(rates)")["function"]
    assert fingerprint_function(function) != fingerprint_function(function)


def test_only_the_functions_themselves_are_quoted():
    helper = "def helper():\n    return 2\n"
    cell = f"KEY = 'sk-1'\n{helper}key, function = 'sk-2', lambda x: helper() * x"
    sources = FunctionPrint(in_a_cell(cell)["function"]).sources
    assert sources == [["<lambda>", "lambda x: helper() * x"], ["helper", helper]]


@pytest.mark.parametrize("wrap", ["mask", "functools.partial(mask)"])
def test_a_function_that_was_redefined_after_it_was_passed_is_refused(wrap):
    first = "def mask():\n    return 1\n"
    names = in_a_cell(f"import functools\n{first}held = {wrap}")
    code.refuse_redefined({"mask": in_a_cell(first, names)["held"]})
    in_a_cell(first.replace("1", "2"), names)
    with pytest.raises(InputError, match="mask was redefined"):
        code.refuse_redefined({"mask": names["held"]})


def test_using_what_a_function_names_does_not_change_it():
    source = """
import functools, tokenizers, torch, transformers
from nawah_lib.tokenizer import assemble

class Rates:
    @functools.cached_property
    def table(self): return [1]
    def __getitem__(self, at): return 2 * self.table[at]

rates, backend = Rates(), assemble([])
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
vocabulary = backend.get_vocab()
sizes = {"hidden_size": 2, "num_attention_heads": 1, "intermediate_size": 2}
config = transformers.BertConfig(num_hidden_layers=1, vocab_size=300, **sizes)
torch.manual_seed(0)
teacher = transformers.BertModel(config)

def function(folder):
    batch = tokenizer(["a", "b c"], padding=True, max_length=9, truncation=True,
        return_tensors="pt")
    teacher.eval()(**batch, output_hidden_states=True)
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    return rates[0], len(vocabulary)
"""
    function = in_a_cell(source)["function"]
    before = FunctionPrint(function).parts
    with TemporaryDirectory() as folder:
        function(folder)
    assert FunctionPrint(function).parts == before
    assert FunctionPrint(in_a_cell(source)["function"]).parts == before
    for old, new in [("2 * self", "3 * self"), ("seed(0)", "seed(1)"), ("=300", "=301")]:
        assert FunctionPrint(in_a_cell(source.replace(old, new))["function"]).parts != before


def test_a_container_that_holds_itself_ends():
    source = "ring = [{}]\nring.append(ring)\nfunction = lambda: ring"
    first, other = (fingerprint_function(in_a_cell(source.format(n))["function"]) for n in (1, 2))
    assert first != other


@pytest.mark.parametrize("name", ["tokenizer/bpe.py", "pretrain/attention.c"])
def test_any_source_file_of_the_library_counts(tmp_path, monkeypatch, name):
    (file := tmp_path / name).parent.mkdir()
    file.write_text("one\n")
    monkeypatch.setattr(code, "LIBRARY", tmp_path)
    monkeypatch.setattr(code, "_IMPORTED", code._library_source())
    recorded = [code.current_code()]
    file.write_bytes(b"one\r\n")
    file.with_suffix(".pyc").write_text("compiled")
    assert code.other_code(recorded) == []
    file.write_text("two\n")
    assert code.other_code(recorded) == ["the library's source changed"]
    # What a kernel makes after the edit, with the old module loaded, is not the new code's work.
    recorded = [code.current_code()]
    assert code.other_code(recorded) == []
    monkeypatch.setattr(code, "_IMPORTED", code._library_source())
    assert code.other_code(recorded) == ["the library's source changed"]


def test_a_notebook_counts_by_its_code_alone(tmp_path):
    def printed(parameters="size: int = 1", body="%time x = 1", prose="Words", more=()):
        cells = [("code", parameters, ["parameters"]), ("markdown", prose, []), ("code", body, [])]
        listed = [
            {"cell_type": kind, "source": source, "metadata": {"tags": tags}}
            for kind, source, tags in (*cells, *more)
        ]
        (tmp_path / "n.ipynb").write_text(json.dumps({"cells": listed}))
        return fingerprint_notebook(tmp_path / "n.ipynb")

    injected = [("code", "size = 3", ["injected-parameters"]), ("code", "# Nothing", [])]
    assert printed() == printed("size: int = 2", "# Timed\n%time x = 1", "Other", injected)
    assert printed() != printed(body="%time x = 2")
    assert printed() != printed("size: int = 1\nbpe.SPLIT_PATTERN = '.'")
