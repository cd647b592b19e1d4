"""The `nawah` command as a program."""


def test_a_terminal_that_lacks_a_character_gets_its_escape(shell, tmp_path):
    printed = shell("PYTHONIOENCODING=ascii nawah init نواة", tmp_path).stdout
    assert r"\u0646" in printed and (tmp_path / "نواة/notebooks").is_dir()
