"""The worked experiments and the page of one's first run as they are written, at the smoke size."""

import re
from functools import partial

import nbformat
import pytest
import yaml

from nawah_lib import InputError
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.evaluate import load_predictor
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.pipeline.kernel import execute_notebook
from nawah_lib.pipeline.project import notebook_defaults
from nawah_lib.runs.csvfile import read_csv
from tests.evaluate.toys import save_encoder
from tests.onebit.oracles import save_random_model
from tests.pipeline.conftest import ROOT

pytestmark = pytest.mark.release

IN_A_KERNEL = ROOT / "notebooks/examples/whole_word_masking.ipynb"
ROUTER = ROOT / "notebooks/examples/router.ipynb"
ONE_BIT = ROOT / "notebooks/examples/what_one_bit_costs.ipynb"
OWN_TESTS = {
    ROOT / f"notebooks/examples/{name}.ipynb"
    for name in ("electra", "pretrained", "chat_finetuning")
}
OTHERS = sorted(
    set(ROOT.glob("notebooks/examples/*.ipynb")) - OWN_TESTS - {IN_A_KERNEL, ROUTER, ONE_BIT}
)
SMOKE = {"profile": "smoke", "max_steps": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


def check(run_dir, seeds):
    """The arm's own function must have reached its weights."""
    runs = read_csv(max(run_dir.glob("sweep/*/runs.csv"), key=lambda path: path.stat().st_mtime))
    assert runs.state.tolist() == ["done"] * runs.arm.nunique() * seeds
    assert runs["held-out loss"].nunique() == len(runs) > seeds


def test_whole_word_masking_runs_in_a_kernel(folder):
    parameters = {"run_dir": str(folder / "run"), **SMOKE, "seeds": 2}
    executed = execute_notebook(
        str(IN_A_KERNEL), str(folder / "executed.ipynb"), parameters=parameters, progress_bar=False
    )
    outputs = [output for cell in executed.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert any("2 pretraining seeds" in output.get("text", "") for output in outputs)
    check(folder / "run", 2)


def test_each_example_has_a_folder_of_its_own():
    sweeping = [
        path
        for path in ROOT.glob("notebooks/examples/*.ipynb")
        if "sweep(" in path.read_text("utf-8")
    ]
    assert len({notebook_defaults(path)["run_dir"] for path in sweeping}) == len(sweeping) >= 4


def run_cells(path, folder, until=None, **parameters):
    values = {}
    for cell in nbformat.read(path, as_version=4).cells:
        assert not cell.get("outputs")
        if until and cell.source.startswith(until):
            break
        if cell.cell_type == "code":
            exec(cell.source, values)
        if "parameters" in cell.metadata.get("tags", ()):
            values |= {"run_dir": str(folder / "run"), **SMOKE, "seeds": 1, **parameters}
    return values


@pytest.mark.parametrize("path", OTHERS, ids=lambda path: path.stem)
@pytest.mark.usefixtures("no_drawing")
def test_the_other_examples_run(path, folder):
    values = run_cells(path, folder, widths=[16, 32])
    assert "differ in the recipe" not in values["study"].verdict
    check(folder / "run", 1)


@pytest.mark.usefixtures("no_drawing")
def test_electra_is_ranked_by_its_task_alone(tmp_path):
    values = run_cells(ROOT / "notebooks/examples/electra.ipynb", tmp_path)
    verdict = values["study"].verdict
    assert "not ranked by held-out loss" in verdict and "F1 on journeys" in verdict
    assert values["result"].metrics["architecture"] == "ElectraForPreTraining"


@pytest.mark.usefixtures("no_drawing")
def test_the_example_of_the_shipped_encoder_trains_from_one_parameter_file(tmp_path):
    notebook, pairs = ROOT / "notebooks/examples/pretrained.ipynb", tmp_path / "pairs.tsv"
    shipped = yaml.safe_load(notebook.with_suffix(".yaml").read_text("utf-8"))
    pairs.write_text("ar\ten\nماء بارد\tcold water\nنهر طويل\ta long river\n", encoding="utf-8")
    own = {"sentences": [str(pairs)], "04_pretrain": {"pairs": [str(pairs)]}, "02_bins": {}}
    own["01_tokenizer"] = {"corpora": sample_corpora()}
    assert own.keys() == shipped.keys()
    (file := tmp_path / "own.yaml").write_text(yaml.safe_dump(own))
    values = run_cells(notebook, tmp_path, parameter_file=str(file))
    assert values["result"].metrics["pairs"] == 2 and len(values["vectors"]) == 3
    assert len(values["text"].corpora["ar"]) == 2
    assert values["settings"].replace(**shipped["04_pretrain"]).chosen_recipe.text_weight


@pytest.mark.usefixtures("no_drawing")
def test_the_router_answers_in_onnxruntime_as_it_did_before_the_export(folder):
    values = run_cells(ROUTER, folder, epochs=1, shots=1)
    assert "router" in set(values["few"].method)
    confidence = list(values["routed"].confidence)
    assert confidence == pytest.approx(list(values["answers"].confidence), abs=0.05)
    written = read_csv(values["folder"] / "routed.csv")
    assert confidence == pytest.approx(list(written.confidence), abs=1e-5)
    assert list(values["routed"].route.isna()) == list(written.rejected)
    card = (values["classifier"] / "README.md").read_text("utf-8")
    assert f"threshold {values['config']['nawah_calibration']['threshold']:.4f}." in card
    assert "| Fine-tune |" in card and "| TF-IDF |" in card and "Fine-tuned from pretrained" in card

    with (values["folder"] / "queries.csv").open("a") as queries:
        queries.write("A query of my own\n")
    exec(nbformat.read(ROUTER, as_version=4).cells[-1].source, values)
    assert list(read_csv(values["folder"] / "routed.csv").text)[4:] == ["A query of my own"]


@pytest.mark.usefixtures("no_drawing")
def test_the_router_keeps_namesakes_apart_and_has_the_options_that_it_asks_for(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("NAWAH_ROOT", str(tmp_path))
    save_encoder(tmp_path / "tiny")
    for name, labels in {"first": ["نعم", "لا"], "second": ["ab", "cd"]}.items():
        (tmp_path / name).mkdir()
        rows = "".join(f"w{n},{labels[n % 2]}\n" for n in range(40))
        (tmp_path / name / "my.csv").write_text(f"text,label\n{rows}", "cp1256")
    monkeypatch.chdir(tmp_path / "second")  # Paths start at the project's root, and not here.
    run = partial(run_cells, ROUTER, tmp_path, until="## Where", model="./tiny", epochs=1, shots=0)

    with pytest.raises(InputError, match="encoding"):
        run(csv="first/my.csv")
    first, second = run(csv="first/my.csv", encoding="cp1256"), run(csv="second/my.csv")
    assert set(load_predictor(first["classifier"]).labels()) == {"نعم", "لا"}
    assert set(load_predictor(second["classifier"]).labels()) == {"ab", "cd"}
    with pytest.raises(InputError, match="force"):
        run(csv="second/my.csv", epochs=2)
    run(csv="second/my.csv", epochs=2, force=True)
    assert {"force", *TaskOptions.names()} - notebook_defaults(ROUTER).keys() == {"pair_key"}


@pytest.mark.usefixtures("no_drawing")
def test_one_bit_is_weighed_against_the_first_type(tmp_path):
    model = save_random_model(tmp_path / "model", "qwen2", [("t", "h")])
    small = {"types": ["F16", "Q1_0"], "steps": 2, "holdout_tokens": 100}
    costs = read_csv(
        run_cells(ONE_BIT, tmp_path, model=str(model), **small)["folder"] / "costs.csv"
    )
    assert list(costs.share_of_weights.round(1)) == [1.0, 0.2]
    assert (costs.loss_after < costs.loss_before).all()
    assert costs.gap_before[0] == 0 != costs.gap_before[1]


@pytest.mark.usefixtures("no_drawing")
def test_the_first_experiment_runs(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    monkeypatch.setenv("NAWAH_ROOT", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    exec(
        code.replace('"quick")', '"smoke").replace(max_steps=2, num_layers=1)').replace(
            "arms)", "arms, 2)"
        ),
        {},
    )
    forms = re.findall(r"^\| `(pairs: .*?)`", page, re.MULTILINE)
    printed = capsys.readouterr().out
    assert len(forms) == 5 and sum(form in printed for form in forms) == 1
    check(tmp_path / "outputs/smoke", 2)
