"""`nawah init`."""

from nawah_lib.pipeline.project import template_root


def test_init_copies_the_notebooks_and_params_and_overwrites_nothing(nawah, tmp_path):
    folder = tmp_path / "new" / "project"
    nawah("init", folder)
    root = template_root()
    for source in [*root.glob("notebooks/*.ipynb"), *root.glob("params/*/*.yaml")]:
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
