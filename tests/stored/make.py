"""Write an archive of all that a release stores, by running that release's own code.

    git worktree add ../released COMMIT
    PYTHONPATH=../released python tests/stored/make.py COMMIT

`COMMIT-vectors` as the name writes only the runs of `embed` and of a teacher.

The archive is a project. Its `cases.json` gives the settings of each result in it, and `expected/`
what the release made of each unfinished run and each classifier. An archive is never made again:
it stands for files that users have. It is trained in float32 on the CPU, as the tests train.
"""

import itertools
import json
import os
import runpy
import shutil
import signal
import sys
import tarfile
import tempfile
from contextlib import chdir
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import yaml
from matplotlib.figure import Figure
from sentence_transformers import SentenceTransformer

import nawah_lib
from nawah_lib import cli, ngram
from nawah_lib.onebit import standin
from nawah_lib.runs.fingerprint import fingerprint_file

CHECKOUT = Path(nawah_lib.__file__).parents[1]
SAMPLE = CHECKOUT / "nawah_lib/corpus/sample"
FIRST = not hasattr(nawah_lib, "Method")  # 8de3197 had no methods, sweeps or classifiers.
stages = import_module(f"nawah_lib.pipeline.{'stages' if FIRST else 'project'}")
Stepper = import_module("nawah_lib.training.loop").Stepper

MODEL = {"hidden_size": 16, "num_layers": 1, "seq_len": 16, "chunks_per_step": 4}
TINY = {
    "01_tokenizer": {"vocab_size": 320, "morfessor_types": 200},
    "02_bins": {"workers": 1},
    "03_split": {"num_splits": 2},
    "04_pretrain": {
        **MODEL,
        **{"max_steps": 6, "eval_steps": 3, "holdout_chunks": 4},
        "task_options": {"seeds": 1, "epochs": 1, "max_length": 16},
    },
    "05_ngram": {
        **MODEL,
        **{"heads_per_order": 1, "table_rows": 64, "embedding_dim": 2, "max_steps": 4, "seeds": 2},
        **{"holdout_chunks": 4, "survey_tokens": 1000},
    },
    "06_lora_probe": {
        **{"steps": 4, "save_steps": 2, "eval_steps": 2, "seq_len": 16, "holdout_tokens": 32},
        **{"new_tokens": 2, "rank": 2, "targets": ["attn_q", "ssm_alpha"]},
        "target": "blk.0.ssm_alpha.weight",
    },
    "07_tables": {"vocab_sizes": [300], "alphas": [0.0, 1.0], "morfessor_types": 200, "workers": 1},
}
MEMORY = {
    **{"ngram_memory": True, "ngram_heads_per_order": 1},
    **{"ngram_table_rows": 64, "ngram_embedding_dim": 2},
}
SHAPE = replace(standin.STAND_IN, blocks=4, ffn=128, vocabulary=320)  # The real one takes 1.5 MB.
MASK = '''"""A user's own mask."""

from nawah_lib import mask_tokens

FACTOR = 1.5


def heavier_mask(tokens, rate, vocabulary, rng):
    return mask_tokens(tokens, FACTOR * rate, vocabulary, rng)
'''
TEXTS = ["I forgot my password", "Where is my order?", "أريد إلغاء الطلب", "متى يصل الطرد؟"]
cases = {"finished": {}, "unfinished": {}, "classifiers": []}


def thumbnail(figure, *arguments, save=Figure.savefig, **options):
    """Save a figure in few pixels, as figures would be half of the archive."""
    save(figure, *arguments, **options | {"dpi": 12})


def nawah(line):
    assert cli.main(line.split()) == 0, line


def new_case(run, stage, mask=False, **changes):
    """Describe a stage of a run, which gets the tokenizer and bins of the whole run."""
    for name in ("01_tokenizer", "02_bins") if run != "smoke" else ():
        shutil.copytree(f"outputs/smoke/{name}", f"outputs/{run}/{name}")
    values = {"run_dir": f"outputs/{run}", "profile": "smoke", **TINY[stage], **changes}
    return {"stage": stage, "settings": values, "mask": mask}


def build(case):
    settings = stages.settings_class(case["stage"])(**case["settings"])
    options = {}
    if case["mask"]:
        options["method"] = nawah_lib.Method(mask=runpy.run_path("my_mask.py")["heavier_mask"])
    return stages.entry_function(case["stage"])(settings, **options)


def finished(run, stage, **changes):
    case = cases["finished"][f"{run}/{stage}"] = new_case(run, stage, **changes)
    build(case)


def unfinished(run, stage, keep, stop_at, **changes):
    """Press Ctrl-C in a step, and keep both what that leaves and the files that it resumes to."""
    case = cases["unfinished"][f"{run}/{stage}"] = new_case(run, stage, **changes)
    calls, take_step = itertools.count(1), Stepper.run

    def interrupted(*arguments, **options):
        if next(calls) == stop_at:
            signal.raise_signal(signal.SIGINT)
        return take_step(*arguments, **options)

    folder = Path("outputs", run, stage)
    with mock.patch.object(Stepper, "run", interrupted):
        try:
            build(case)
        except (KeyboardInterrupt, Exception) as stop:
            print(f"{folder}: {stop!r}")
    assert not (folder / "manifest.json").exists()
    shutil.copytree(folder, "stopped")
    build(case)
    for path in (path for pattern in keep for path in folder.glob(pattern)):
        target = Path("expected", path.relative_to("outputs"))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    shutil.rmtree(folder)
    Path("stopped").rename(folder)


def write_runs():
    for stage, values in TINY.items():
        if FIRST:
            values.pop("task_options", None)
        profile = {"run_dir": "outputs/smoke", "profile": "smoke", **values}
        Path(f"params/smoke/{stage}.yaml").write_text(yaml.safe_dump(profile))
        with mock.patch.object(standin, "STAND_IN", SHAPE):
            finished("smoke", stage)
        if stage == "01_tokenizer":
            nawah("run 01 --profile smoke")  # For an executed notebook and a report
    finished("memory", "04_pretrain", tasks=[], **MEMORY)
    halfway = {"tasks": [], "save_steps": 3, "stop_at": 4 if FIRST else 3}
    weights = ["model/*.safetensors"]
    unfinished("stopped", "04_pretrain", weights, **halfway)
    unfinished("stopped-memory", "04_pretrain", weights, **halfway, **MEMORY)
    # 962b4d0 stops in the run whose model is saved. 8de3197 first took 36 steps to time them.
    study = {"seeds": 1, "budgets": ["tokens"], "stop_at": 50 if FIRST else 22}
    unfinished("stopped-ablation", "05_ngram", ["*.safetensors", "ablation.csv"], **study)
    shutil.copy("outputs/smoke/06_lora_probe/stand-in.gguf", "model.gguf")
    unfinished("stopped-adapter", "06_lora_probe", ["adapter.gguf"], stop_at=3, model="model.gguf")
    if not FIRST:
        Path("my_mask.py").write_text(MASK)
        finished("mask", "04_pretrain", mask=True, tasks=[])
        unfinished("stopped-mask", "04_pretrain", weights, mask=True, **halfway)


def write_shards():
    nawah("split --input-prefix outputs/smoke/02_bins/en --output-dir shards --num-splits 2")
    nawah("merge shards/split --output-prefix merged/en")


def write_memory_model():
    from transformers import AutoTokenizer

    model = ngram.load_memory_model("outputs/smoke/05_ngram", in_memory=True)
    tokenizer = AutoTokenizer.from_pretrained("outputs/smoke/01_tokenizer/tokenizer")
    ngram.save_memory_model(model, tokenizer, "memory-model")
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.arange(10, 22)[None]).logits
    Path("expected/memory-logits.json").write_text(json.dumps(logits[0, :, :8].tolist()))


def write_sweep():
    case = new_case("swept", "04_pretrain", tasks=[], max_steps=3)
    case["arms"] = {"baseline": {}, "more masks": {"recipe_options": {"mask_rate": 0.4}}}
    nawah_lib.sweep(nawah_lib.PretrainSettings(**case["settings"]), case["arms"], seeds=1)
    cases["sweep"] = case


def write_classifiers():
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    Path("data").mkdir()
    for name in ("helpdesk-en.tsv", "journeys-en-train.conll", "journeys-en-test.conll"):
        shutil.copy(SAMPLE / name, "data")
    evaluate = "evaluate outputs/smoke/04_pretrain/model --seeds 1 --epochs 1 --max-length 16"
    nawah(f"{evaluate} --tasks data/helpdesk-en.tsv --out scores/helpdesk --save saved")
    nawah(f"{evaluate} --tasks data/journeys-en-*.conll --out scores/journeys --save saved")
    nawah("export saved/helpdesk-en -o exported/float")
    nawah("export saved/helpdesk-en -o exported/int8 --int8")
    Path("data/new.csv").write_text("\n".join(["text", *TEXTS, ""]), encoding="utf-8")
    cases["classifiers"] = ["saved/helpdesk-en", "exported/float", "exported/int8"]
    for folder in cases["classifiers"]:
        nawah(f"predict {folder} data/new.csv -o expected/{folder}.csv")
    tagger = AutoModelForTokenClassification.from_pretrained("saved/journeys-en")
    inputs = AutoTokenizer.from_pretrained("saved/journeys-en")(TEXTS[0], return_tensors="pt")
    with torch.no_grad():
        logits = tagger(**inputs).logits[0].tolist()
    cases["tagger"] = {"folder": "saved/journeys-en", "text": TEXTS[0], "logits": logits}


def write_text_vectors():
    for stage in ("01_tokenizer", "02_bins"):
        finished("smoke", stage)
    own = {"tasks": [], "recipe": "embed", "recipe_options": {"ballast": 3}}
    finished("embed", "04_pretrain", **own)
    SentenceTransformer("outputs/embed/04_pretrain/model").save("teacher", create_model_card=False)
    taught = {"tasks": [], "teacher": "teacher"}
    finished("taught", "04_pretrain", **taught)
    for run, changes in (("stopped-embed", own), ("stopped-taught", taught)):
        unfinished(run, "04_pretrain", [], stop_at=3, save_steps=3, **changes)
    texts = cases["texts"] = ["my order", "password", "الطلب"]  # None is truncated.
    models = [*cases["finished"].items()][2:]
    cases["vectors"] = {name: build(case).embed(texts).tolist() for name, case in models}


def hide_folder(folder):
    """Write `/project` where a file holds `folder`, and update its recorded fingerprint."""
    paths = [path for path in Path().rglob("*") if path.is_file()]
    changes = [(str(folder), "/project")]
    for old, new in changes:
        for path in paths:
            if old.encode() in (content := path.read_bytes()):
                before = fingerprint_file(path)
                path.write_bytes(content.replace(old.encode(), new.encode()))
                changes.append((before, fingerprint_file(path)))


def anonymous(info):
    info.uid, info.gid, info.uname, info.gname = 0, 0, "", ""
    return info


def pack(archive):
    """Pack the project, with files of one name together so that their copies compress."""
    paths = [path for path in Path().rglob("*") if "__pycache__" not in path.parts]
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted(paths, key=lambda path: (path.is_file(), path.name, path)):
            tar.add(path, recursive=False, filter=anonymous)


def main(release):
    archive = Path(__file__).resolve().with_name(f"{release}.tar.xz")
    os.environ |= {"PYTHONPATH": str(CHECKOUT), "CUDA_VISIBLE_DEVICES": ""}
    torch.cpu._is_avx512_bf16_supported = lambda: False
    signal.signal(signal.SIGINT, signal.default_int_handler)
    project = Path(tempfile.gettempdir(), "project")
    project.mkdir()
    with chdir(project), mock.patch.object(Figure, "savefig", thumbnail):
        shutil.copytree(CHECKOUT / "notebooks", "notebooks")
        shutil.copytree(CHECKOUT / "params", "params")
        writers = [write_runs, write_shards, write_memory_model]
        writers += [] if FIRST else [write_sweep, write_classifiers]
        for write in [write_text_vectors] if release.endswith("-vectors") else writers:
            write()
        Path("cases.json").write_text(json.dumps(cases, indent=1))
        hide_folder(project)
        pack(archive)
    shutil.rmtree(project)


if __name__ == "__main__":
    main(sys.argv[1])
