import json
import struct
import threading
from contextlib import suppress
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from nawah_lib.cli import main
from nawah_lib.onebit import create_adapter, hub, load_model, save_adapter, standin
from nawah_lib.onebit.adapter import choose_targets
from nawah_lib.onebit.architecture import open_model
from nawah_lib.onebit.container import open_gguf
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to
from nawah_lib.stages.lora_probe.settings import ProbeSettings
from tests.onebit.oracles import read_tensors, rewrite

IDS = torch.arange(6)[None]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["attn_q"], ["blk.3.attn_q"]),
        (["output"], ["output"]),
        (["blk.2.ssm_out.weight", "token_embd"], ["token_embd", "blk.2.ssm_out"]),
        (["blk.[03].ffn_up, attn_v"], ["blk.0.ffn_up", "blk.3.attn_v", "blk.3.ffn_up"]),
        (["blk.1.ssm_*"], ["blk.1.ssm_alpha", "blk.1.ssm_beta", "blk.1.ssm_out"]),
    ],
)
def test_targets_are_named_by_tensor_kind_or_pattern(patterns, expected, models):
    chosen = choose_targets(open_gguf(models["qwen35"]), patterns)
    assert chosen == [f"{name}.weight" for name in expected]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["attn_q", "nothing"], "nothing is missing"),
        (["attn_norm"], "no matrix"),
        (["token_embd"], "also the output layer"),
        ([","], "none given"),
        (["all", "--rank", "0"], "rank"),
        (["all", "--rank", "100000000"], "from 1 to 256"),
        (["all", "--alpha", "nan"], "alpha is nan"),
        (["all", "--seed", "-1"], "seed is -1"),
    ],
)
def test_a_bad_adapter_is_not_written(arguments, cause, models, tmp_path, capsys):
    assert main(["adapter", str(models["qwen3"]), str(tmp_path / "a.gguf"), *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert list(tmp_path.glob("[!.]*")) == []


def test_a_fresh_adapter_has_the_standard_form_and_changes_nothing(models, tmp_path):
    create_adapter(models["qwen3"], path := tmp_path / "a.gguf", rank=4, alpha=6)
    fields = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    keys = ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha")
    assert [fields[key] for key in keys] == ["qwen3", "adapter", "lora", 6.0]
    halves = read_tensors(path)
    a, b = (halves[f"blk.1.attn_k.weight.lora_{letter}"][0] for letter in "ab")
    assert (len(halves), a.shape, b.shape) == (2 * 2 * 7, (4, 256), (64, 4))
    assert a.all() and not b.any()
    logits = [load_model(models["qwen3"], adapter)(IDS).logits for adapter in (None, path)]
    assert torch.equal(*logits)


def test_saving_gives_back_the_adapter_that_was_loaded(models, adapters, tmp_path):
    save_adapter(load_model(models["qwen35"], adapters["qwen35"]), tmp_path / "again.gguf")
    np.testing.assert_equal(read_tensors(tmp_path / "again.gguf"), read_tensors(adapters["qwen35"]))
    assert open_gguf(tmp_path / "again.gguf").metadata == open_gguf(adapters["qwen35"]).metadata


def test_an_adapter_in_float16_loads(models, adapters, tmp_path):
    halves = {
        n: data.astype(np.float16) for n, (data, _) in read_tensors(adapters["qwen3"]).items()
    }
    paths = adapters["qwen3"], rewrite(adapters["qwen3"], tmp_path / "half.gguf", None, halves)
    logits = [load_model(models["qwen3"], path)(IDS).logits for path in paths]
    torch.testing.assert_close(*logits, atol=0.01, rtol=0)


def test_force_replaces_a_fresh_adapter_but_no_model_or_folder(models, nawah, tmp_path):
    model, other, path = (tmp_path / name for name in ("model.gguf", "other.gguf", "a.gguf"))
    for copy in (model, other):
        copy.write_bytes(original := models["qwen3"].read_bytes())
    nawah("adapter", model, path, "attn_q")
    assert "--force" in nawah("adapter", model, path, "attn_k", status=1)
    nawah("adapter", model, path, "attn_k", "--force")
    assert "blk.0.attn_k.weight.lora_a" in read_tensors(path)
    for target in (model, other, tmp_path):
        assert str(target) in nawah("adapter", model, target, "all", "--force", status=1)
    assert model.read_bytes() == other.read_bytes() == original
    assert not (tmp_path / "set-aside").exists()


def test_a_trained_adapter_takes_force_and_is_set_aside(models, adapters, tmp_path):
    model, path = load_model(models["qwen3"], adapters["qwen3"]), tmp_path / "a.gguf"
    create_adapter(models["qwen3"], path)
    save_adapter(model, path)
    trained = path.read_bytes()
    for replace in (partial(save_adapter, model), partial(create_adapter, models["qwen3"])):
        with pytest.raises(InputError, match="force"):
            replace(path)
        assert path.read_bytes() == trained
        replace(path, force=True)
    assert [one.read_bytes() for one in tmp_path.glob("set-aside/*")] == [trained] * 2


def test_a_full_disk_is_named_and_keeps_the_old_adapter(models, tmp_path, full_disk):
    create_adapter(models["qwen3"], path := tmp_path / "a.gguf", "attn_q")
    before = path.read_bytes()
    for size in (100, 20_000):  # In the header, and in a tensor
        with full_disk(size), pytest.raises(InputError, match="Free some space"):
            create_adapter(models["qwen3"], path, force=True)
    assert path.read_bytes() == before


def test_an_adapter_warns_on_another_base_of_the_same_shape(
    models, shapes, merges, adapters, tmp_path, capsys
):
    standin.write_random_model(other := tmp_path / "other.gguf", shapes["qwen3"], merges, seed=1)
    renamed = rewrite(models["qwen3"], tmp_path / "same.gguf", {"general.name": "Renamed"})
    unmarked = rewrite(adapters["qwen3"], tmp_path / "old.gguf", {"nawah.base_fingerprint": None})
    assert "nawah.base_fingerprint" not in open_gguf(unmarked).metadata
    load_model(renamed, adapters["qwen3"])
    load_model(other, unmarked)
    assert "another base" not in capsys.readouterr().err
    load_model(other, adapters["qwen3"])
    assert f"made for another base model than {other}" in capsys.readouterr().err


@pytest.fixture
def local_hub(models, tmp_path, monkeypatch):
    """Serve one repository, owner/tiny, from this process as the Hub would."""
    from huggingface_hub import constants

    files = {"Tiny-Q1_0.gguf": models["qwen3"].read_bytes(), "Tiny-PTQ1_0.gguf": b"other"}

    files["Tiny-F16.gguf"] = files["Tiny-Q1_0.gguf"]
    served = SimpleNamespace(files=files, sent=[], ranges=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = files.get(self.path.removeprefix("/owner/tiny/resolve/main/"))
            if self.path.startswith("/api/models/owner/tiny/tree/main"):
                entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
                body = json.dumps(entries).encode()
            if body and served.ranges and (part := self.headers["Range"]):
                body = body[: int(part.removeprefix("bytes=0-")) + 1]
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", sha1(body or b"").hexdigest())
            self.end_headers()
            if self.command == "GET":
                served.sent.append(len(body or b""))
                with suppress(ConnectionError):
                    self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        yield served
        server.shutdown()


def test_a_model_may_be_a_hub_address(local_hub, models):
    for address in [
        "hf://owner/tiny/Tiny-Q1_0.gguf",
        "hf://owner/tiny@main/Tiny-Q1_0.gguf",
        "owner/tiny",
        "owner/tiny:q1_0",
        "https://huggingface.co/owner/tiny/blob/main/Tiny-Q1_0.gguf?download=true",
    ]:
        assert hub.fetch(address).read_bytes() == models["qwen3"].read_bytes(), address
    logits = [load_model(place)(IDS).logits for place in ("owner/tiny", models["qwen3"])]
    assert torch.equal(*logits)
    with pytest.raises(InputError, match="Tiny-Q1_0.gguf, Tiny-PTQ1_0.gguf"):
        hub.fetch("owner/tiny:Q4")
    with pytest.raises(InputError, match="absent.gguf"):
        hub.fetch("hf://owner/tiny/absent.gguf")


@pytest.mark.parametrize(
    ("kinds", "part", "chosen"),
    [
        ("F16 PTQ1_0 TQ1_0 PQ2_0 Q2_0", "", "Q2_0"),
        ("F16 PTQ1_0 PQ2_0", "", "PQ2_0"),
        ("PQ2_0 Q2_0", ":q2_0", "Q2_0"),
        ("PTQ1_0 Q2_0", ":ptq1", "PTQ1_0"),
        ("F16 PTQ1_0 TQ1_0", "", None),
        ("Q2_0 Q2_0_g64 PQ2_0", "", None),
    ],
)
def test_a_repository_means_its_one_file_for_the_kernel(kinds, part, chosen, local_hub):
    local_hub.files.clear()
    local_hub.files.update({f"Tiny-{kind}.gguf": kind.encode() for kind in kinds.split()})
    if chosen:
        assert hub.fetch(f"owner/tiny{part}").read_text() == chosen
    else:
        with pytest.raises(InputError, match="name one GGUF file"):
            hub.fetch("owner/tiny")


@pytest.mark.parametrize("command", [["chat"], ["finetune", "a.txt"]], ids=lambda one: one[0])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"general.architecture": "gemma3"}, "'gemma3'"),
        ({"prism.hadamard.version": 3, "general.description": "long" * 2**18}, "version = 3"),
        ({"tokenizer.ggml.pre": "new"}, "pre-tokenizer"),
        ({}, "unknown tensor type, 99"),
    ],
)
def test_a_header_that_will_be_refused_stops_the_download(
    change, cause, command, local_hub, models, nawah, tmp_path
):
    data = rewrite(models["qwen3"], tmp_path / "a.gguf", change).read_bytes()
    entries = [b"token_embd.weight" + struct.pack("<IQQI", 2, 256, 400, n) for n in (41, 99)]
    local_hub.files["Tiny-Q1_0.gguf"] = (data if change else data.replace(*entries)) + bytes(
        20 << 20
    )
    (tmp_path / "a.txt").write_text("One bit is enough.")
    printed = nawah(command[0], "owner/tiny", *command[1:], status=1)
    assert "owner/tiny/Tiny-Q1_0.gguf" in printed and cause in printed
    assert max(local_hub.sent) <= 16 << 20 and not list(tmp_path.glob("cache/**/blobs/*"))


def test_a_header_is_fetched_once_and_also_from_a_mirror_without_ranges(local_hub):
    local_hub.ranges = False
    local_hub.files["Tiny-Q1_0.gguf"] += bytes(17 << 20)
    assert open_model("hf://owner/tiny/Tiny-Q1_0.gguf").architecture == "qwen3"
    local_hub.sent.clear()
    assert open_model("hf://owner/tiny/Tiny-Q1_0.gguf").architecture == "qwen3"
    assert not local_hub.sent


def test_a_peft_folder_gets_the_command_that_converts_it(local_hub, models, nawah, tmp_path):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"0"}
    (folder := tmp_path / "my lora").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    local_hub.files.clear()
    local_hub.files.update(files)
    for given in (folder, folder / "adapter_model.safetensors", "owner/tiny"):
        printed = nawah("chat", models["qwen3"], "--adapter", given, status=1)
        assert "convert_lora_to_gguf.py" in printed and "nawah convert" not in printed
    assert f"convert_lora_to_gguf.py '{folder}'" in nawah("convert", folder, "-o", "a", status=1)


def test_offline_a_cached_model_is_found_by_its_repository(local_hub, monkeypatch):
    from huggingface_hub import constants

    cached = hub.fetch("owner/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for address in ("owner/tiny", "owner/tiny:q1", f"hf://owner/tiny@{'a' * 40}"):
        assert hub.fetch(address) == cached
    with pytest.raises(InputError, match="owner/other.*HF_HUB_OFFLINE"):
        hub.fetch("owner/other")


def test_a_secret_in_an_address_is_neither_printed_nor_stored(local_hub, nawah, tmp_path):
    link = "https://me:hunter2@huggingface.co/owner/tiny/blob/main/{}.gguf?token=hunter2"
    (tmp_path / "a.txt").write_text("One bit is enough.")
    printed = nawah("finetune", link.format("Tiny-Q1_0"), "a.txt", "--steps", 1, "--new-tokens", 0)
    printed += nawah("probe", link.format("absent"), "a.gguf", "SSM", "output", status=1)
    stored = [path.read_bytes() for path in (tmp_path / "outputs").rglob("*") if path.is_file()]
    assert stored and not any(b"hunter2" in one for one in (printed.encode(), *stored))


def test_settings_tell_paths_from_addresses(tmp_path):
    (tmp_path / "here").mkdir()
    with relative_to(tmp_path):
        for path in ("models/a.gguf", "here/deep/a.gguf", "a.gguf"):
            assert ProbeSettings(model=path).model == str(tmp_path / path)
        assert ProbeSettings(model="owner/tiny").model == "hf://owner/tiny"
        assert ProbeSettings(model="hf://owner/tiny/a.gguf").model == "hf://owner/tiny/a.gguf"
