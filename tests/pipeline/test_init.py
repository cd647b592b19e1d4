"""`nawah init`."""

import shutil

from nawah_lib.pipeline.project import template_root


def test_init_copies_the_notebooks_and_params_and_keeps_edits(nawah, tmp_path):
    folder = tmp_path / "new" / "project"
    nawah("init", folder)
    root = template_root()
    for source in [*root.glob("notebooks/**/[!.]*.ipynb"), *root.glob("params/*/*.yaml")]:
        if ".ipynb_checkpoints" not in source.parts:
            assert (folder / source.relative_to(root)).read_bytes() == source.read_bytes()
    mine, lost = folder / "params/quick/01_tokenizer.yaml", folder / "notebooks/02_bins.ipynb"
    mine.write_text("seed: 1")
    lost.unlink()
    printed = nawah("init", folder)
    assert mine.read_text() == "seed: 1" and f"{mine} differs" in printed and lost.is_file()


def test_init_onto_a_file_is_one_message(nawah, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "Check the path" in nawah("init", tmp_path / "file", status=1)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_newer_nawah_replaces_only_its_own_unchanged_copies(nawah, tmp_path, monkeypatch):
    packaged, folder = tmp_path / "packaged", tmp_path / "project"
    names = ["notebooks/01.ipynb", "notebooks/examples/mask.ipynb", "params/quick/01.yaml"]
    for name in names:
        (packaged / name).parent.mkdir(parents=True)
        (packaged / name).write_text("old")
    monkeypatch.setattr("nawah_lib.pipeline.project.template_root", lambda: packaged)
    nawah("init", folder)
    (folder / names[0]).write_text("edited")
    (folder / "notebooks/02.ipynb").write_text("mine")
    shutil.move(folder / "params", tmp_path / "shared")
    (folder / "params").symlink_to(tmp_path / "shared")
    names.append("notebooks/02.ipynb")
    for name in names:
        (packaged / name).write_text("new")
    assert "Wrote 2 files" in nawah("init", folder)
    assert [(folder / name).read_text() for name in names] == ["edited", "new", "new", "mine"]
    assert (folder / "params").is_symlink()
