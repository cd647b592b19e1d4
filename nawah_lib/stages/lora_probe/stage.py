"""06_lora_probe, and `nawah finetune`, which is the same stage without the probes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from math import prod
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.onebit import standin
from nawah_lib.onebit.adapter import Adapter, adapter_of, new_adapter, read_adapter
from nawah_lib.onebit.architecture import context_length, open_model
from nawah_lib.onebit.container import GGUFFile, Layout, fetch
from nawah_lib.onebit.data import Examples, marked, read_examples, split_examples
from nawah_lib.onebit.finetune import FinetuneJob, generate
from nawah_lib.onebit.layers import PackedLinear
from nawah_lib.onebit.model import build_model
from nawah_lib.onebit.probe import TARGETS, check_request, mode_of, run_probe, usual_targets
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.machine import peak_memory_gib
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.lora_probe.results import plot_gradients, plot_loss, plot_memory
from nawah_lib.stages.lora_probe.settings import FILES, FinetuneSettings, ProbeSettings
from nawah_lib.training.checkpoints import (
    CHECKPOINTS,
    History,
    find_checkpoint,
    promote,
    working_folder,
)
from nawah_lib.training.devices import choose_device
from nawah_lib.training.loop import train
from nawah_lib.verdicts import difference, mean_loss

STAND_IN_NAME = "stand-in.gguf"


def run_lora_probe(settings: ProbeSettings) -> Manifest:
    """Probe a model, or the stand-in, and then fine-tune an adapter through it."""
    with _opened(settings) as stage:
        if stage.finished:
            return stage.manifest
        file = _model(settings, stage.out)
        targets = _probe_targets(file, settings)
        finetuning = _Finetuning(file, settings)
        metrics = {"probe_loss": _run_probes(file, targets, settings, stage.out)}
        sizes = [_memory_row("This model", (Layout(*t[:2]) for t in file.tensors.values()))]
        for name, shape in standin.SHAPES.items():
            sizes.append(_memory_row(f"{name} shape", standin.layouts(shape).values()))
        write_csv(stage.out / "memory.csv", sizes)
        save_figure(plot_memory(pd.DataFrame(sizes)), stage.out / "memory.png")
        headline = {
            "Probes passed": " and ".join(targets),
            "Weights, dense float32 / packed": round(
                sizes[0]["float32_bytes"] / sizes[0]["packed_bytes"], 1
            ),
        }
        about = {"stand_in": not settings.model, "size": sizes[0], "figure": "memory.png"}
        return finetuning.run(stage, metrics | about, headline)


def run_finetune(settings: FinetuneSettings) -> Manifest:
    """Fine-tune an adapter through a model."""
    with _opened(settings) as stage:
        if stage.finished:
            return stage.manifest
        return _Finetuning(_model(settings, stage.out), settings).run(stage, {}, {})


def load_examples(settings: FinetuneSettings, vocabulary: Vocabulary) -> Examples:
    """Return the training and held-out sequences that the settings describe."""
    names = ("prompt_key", "answer_key", "chat_template", "parse_special", "seq_len", "max_tokens")
    values = {name: getattr(settings, name) for name in names}
    train_data, valid_data = settings.train_data or _sample(), settings.valid_data
    return split_examples(
        read_examples(train_data, vocabulary, settings, **values),
        read_examples(valid_data, vocabulary, settings, **values) if valid_data else None,
        vocabulary,
        seq_len=settings.seq_len,
        holdout_tokens=settings.holdout_tokens,
        seed=settings.seed,
    )


class LoraJob(FinetuneJob):
    """The fine-tune that the settings describe."""

    def __init__(self, model: Any, examples: Examples, settings: FinetuneSettings) -> None:
        super().__init__(
            model,
            examples,
            settings.steps,
            learning_rate=settings.peak_rate,
            micro_batch=settings.micro_batch,
            grad_accum=settings.grad_accum,
            seed=settings.seed,
        )


def _sample() -> list[str]:
    return [path for paths in sample_corpora().values() for path in paths]


@contextmanager
def _opened(settings: FinetuneSettings) -> Iterator[Stage]:
    """Open the stage, refusing to replace a trained adapter or its checkpoints without force."""
    settings.check()
    folder = settings.folder
    files = {name: fetch(at) for name in ("model", "adapter") if (at := getattr(settings, name))}
    for path in files.values():
        if path.resolve() in (folder.resolve() / name for name in (STAND_IN_NAME, "adapter.gguf")):
            raise InputError(f"{path} would be replaced by this run. Choose another run_dir.")
    inputs: dict[str, Any] = {**files, "train_data": settings.train_data or _sample()}
    inputs |= {"valid_data": settings.valid_data} if settings.valid_data else {}
    inputs |= {} if settings.model else {"the stand-in's vocabulary": _sample()}
    trained = (previous := read_manifest(folder)) and previous.metrics.get("steps")
    protect = "a trained adapter" if trained else ""
    with open_stage(settings, inputs, protect=protect) as stage:
        if not stage.finished and not settings.force:
            find_checkpoint(_checkpoints(stage, settings), _identity(stage, settings))
        yield stage


def _identity(stage: Stage, settings: FinetuneSettings) -> dict[str, Any]:
    """Return all that decides the adapter. Files count by their content, wherever they lie."""
    # Checkpoints of format 1 do not name these two, and must still be found.
    unset = {"parse_special": False, "precision": "auto"}
    ignored = settings.reporting | FILES | {k for k in unset if getattr(settings, k) == unset[k]}
    absent = {f"input {name}": None for name in ("model", "adapter", "valid_data")}
    return absent | {k: v for k, v in stage.identity().items() if k not in ignored}


def _checkpoints(stage: Stage, settings: FinetuneSettings) -> Path:
    """Return where this run's checkpoints go: aside, while it has others to replace."""
    options = {"finished": bool(stage.previous), "force": settings.force}
    identity = _identity(stage, settings)
    return working_folder(stage.folder, identity, code=stage.code[0], **options) / CHECKPOINTS


def _model(settings: FinetuneSettings, out: Path) -> GGUFFile:
    if settings.model:
        return open_model(settings.model)
    say(f"Building {STAND_IN_NAME}: {standin.STAND_IN.blocks} small blocks of random weights.")
    merges = standin.learn_merges(documents(_sample()), standin.STAND_IN.vocabulary)
    standin.write_random_model(out / STAND_IN_NAME, standin.STAND_IN, merges, settings.seed)
    return open_model(out / STAND_IN_NAME)


def _probe_targets(file: GGUFFile, settings: ProbeSettings) -> dict[str, str]:
    """Return mode -> target. A target alone implies its mode, and a mode its usual target."""
    mode, targets = settings.mode, usual_targets(file) or TARGETS
    if settings.target:
        targets = {(mode_of(settings.target) or "SSM") if mode == "BOTH" else mode: settings.target}
    elif mode != "BOTH":
        targets = {mode: targets.get(mode, TARGETS[mode])}
    for chosen, target in targets.items():
        check_request(file, chosen, target, settings.context, any_model=True)
    return targets


def _run_probes(
    file: GGUFFile, targets: dict[str, str], settings: ProbeSettings, out: Path
) -> dict[str, float]:
    """Write probe.csv, and the gradients with their figure, and return each mode's loss."""
    alpha = settings.alpha or 2 * settings.rank
    adapter: str | Adapter = settings.adapter or new_adapter(
        file, list(targets.values()), settings.rank, alpha, settings.seed
    )
    lines, norms, losses = [], [], {}
    for mode, target in targets.items():
        say(f"Probing {target} in mode {mode}.")
        report = run_probe(
            file.path,
            adapter,
            mode,
            target,
            text=settings.text,
            context=settings.context,
            any_model=True,
            device=settings.device,
        )
        lines += [{"mode": mode, "key": key, "value": value} for key, value in report.lines]
        norms += [
            {"mode": mode, "block": i, "norm": n} for i, n in enumerate(report.gradient_norms)
        ]
        losses[mode] = float(dict(report.lines)["LOSS_CROSS_ENTROPY"])
    write_csv(out / "probe.csv", lines)
    write_csv(out / "gradients.csv", norms)
    save_figure(plot_gradients(pd.DataFrame(norms)), out / "gradients.png")
    return losses


def _memory_row(name: str, layouts: Iterable[Layout]) -> dict[str, Any]:
    sizes = [(prod(layout.shape), layout.nbytes) for layout in layouts]
    weights, packed = map(sum, zip(*sizes, strict=True))
    dense = {"bfloat16_bytes": 2 * weights, "float32_bytes": 4 * weights}
    return {"model": name, "weights": weights, "packed_bytes": packed, **dense}


def _say_held_out_loss(history: History) -> None:
    for row in history.evaluations[-1:]:
        if row["step"] == len(history.steps):
            say(f"Held-out loss at step {row['step']:,}: {row['loss']:.3f}")


class _Finetuning:
    """A fine-tune whose inputs have all been read and checked, but whose model is not yet built."""

    def __init__(self, file: GGUFFile, settings: FinetuneSettings) -> None:
        self.file, self.settings = file, settings
        self.device = choose_device(settings.device)
        if settings.seq_len > (longest := context_length(file)):
            raise InputError(
                f"Parameter seq_len is {settings.seq_len}, but {file.path} takes at most {longest}."
            )
        alpha = settings.alpha or 2 * settings.rank
        self._adapter = (
            read_adapter(settings.adapter, file)
            if settings.adapter
            else new_adapter(file, settings.targets, settings.rank, alpha, settings.seed)
        )
        self.vocabulary = Vocabulary(file)
        self.examples = load_examples(settings, self.vocabulary)
        self.prompts, self.remarks = self._prompts(), self._remarks()

    def _prompts(self) -> list[tuple[str, list[int]]]:
        """Return what to generate from: the user's prompts, or else held-out openings."""
        words, openings = self.vocabulary, self.examples.openings
        chat = any(example.prompt is not None for example in self.examples.train)
        template = self.settings.chat_template
        given = [
            (text, words.encode_prompt(text, template) if chat else words.encode(text))
            for text in self.settings.prompts
        ]
        for item in () if given else openings:
            if item.prompt:
                given.append((item.prompt, item.ids[: item.mask.argmax()].tolist()))
            else:
                text = " ".join(words.decode(item.ids[:32].tolist()).split()[:4])
                given.append((text, words.encode(text)))
        return [(text, ids) for text, ids in given if text and self.settings.new_tokens]

    def _remarks(self) -> list[str]:
        """Warn of held-out text that the training data has too, and return what to say of it."""
        leaks, copies, own = self.examples.leaks, self.examples.copies, self.settings.valid_data
        remarks = [f"{copies:,} copies of held-out examples were left out of training."] * bool(
            copies
        )
        if leaks.count:
            words = leaks.describe("held-out tokens", verdict=bool(own) or leaks.share == 1)
            remarks.append(words if own or leaks.share == 1 else f"{words} They are not scored.")
            warn(remarks[-1])
        return remarks

    def _generate(self, model: Any, when: str) -> list[str]:
        texts = []
        with Progress(f"Generating {when} training", len(self.prompts), "texts") as progress:
            for _, ids in self.prompts:
                texts.append(generate(model, self.vocabulary, ids, self.settings.new_tokens))
                progress.advance()
        return texts

    def run(self, stage: Stage, metrics: dict[str, Any], headline: dict[str, Any]) -> Manifest:
        """Train, and finish the stage with the adapter, its tables and these further metrics."""
        settings, examples, out = self.settings, self.examples, stage.out
        model = build_model(self.file, self._adapter, self.device, settings.precision)
        del self._adapter  # The model has its own copy.
        job = LoraJob(model, examples, settings)
        parameters = sum(parameter.numel() for parameter in job.trainable.values())
        say(
            f"Training {len(job.trainable) // 2:,} pairs ({parameters:,} parameters) on "
            f"{len(examples.train):,} sequences; {len(examples.held_out):,} more are held out."
        )
        ways = {(x.kind.name, x.kernel) for x in model.modules() if isinstance(x, PackedLinear)}
        say(f"Kernels: {'; '.join(f'{kind} by {way}' for kind, way in sorted(ways))}.")
        example = marked(examples.train[0], self.vocabulary)
        say(f"One of them, with the trained tokens in ⟦ ⟧:\n{example}")
        texts_before, losses_before = self._generate(model, "before"), job.held_out_losses()
        checkpoints = _checkpoints(stage, settings)
        history = train(
            job,
            checkpoints=checkpoints,
            identity=_identity(stage, settings),
            force=settings.force,
            code=stage.code[0],
            save_steps=settings.save_steps,
            eval_steps=settings.eval_steps if examples.held_out else None,
            label="Fine-tuning",
            on_record=_say_held_out_loss,
        )
        stage.continues(map(dict, history.code))
        job.optimizers.clear()
        texts = zip(self.prompts, texts_before, self._generate(model, "after"), strict=True)
        samples = [{"prompt": p, "before": first, "after": last} for (p, _), first, last in texts]
        adapter_of(model).write(out / "adapter.gguf")
        steps = pd.DataFrame(history.rows(), columns=history.COLUMNS)
        evaluations = pd.DataFrame(history.evaluations, columns=["step", "loss", "tokens"])
        write_csv(out / "train.csv", steps)
        write_csv(out / "eval.csv", evaluations)
        write_csv(out / "samples.csv", samples, ("prompt", "before", "after"))
        save_figure(plot_loss(steps, evaluations), out / "loss.png")
        metrics |= self._held_out(losses_before, job.held_out_losses())
        for when in ("before", "after") if examples.held_out else ():
            headline[f"Held-out loss {when}"] = round(metrics[f"held_out_loss_{when}"], 3)
        if examples.leaks.count:
            headline["Share of held-out text in training"] = round(examples.leaks.share, 3)
        metrics |= {
            "pairs": len(job.trainable) // 2,
            "trainable_parameters": parameters,
            "steps": len(history.steps),
            "training_seconds": history.seconds,
            "samples": samples,
            "example": example,
            "peak_memory_gib": peak_memory_gib(),
        }
        result = stage.finish(metrics | {"headline": headline | {"Trained parameters": parameters}})
        if checkpoints.parent != stage.folder:
            promote(stage.folder)
        return result

    def _held_out(self, before: ArrayLike, after: ArrayLike) -> dict[str, Any]:
        """Return the metrics of the held-out sequences, given their losses."""
        tokens = [int(example.mask.sum()) for example in self.examples.held_out]
        first, last = (mean_loss(one, tokens) if tokens else None for one in (before, after))
        change = difference(last, first) if first and last and len(tokens) > 1 else None
        return {
            "held_out_loss_before": first and first.mean,
            "held_out_loss_after": last and last.mean,
            "held_out_change": change and asdict(change),
            "held_out_sequences": len(tokens),
            "held_out_remarks": self.remarks,
            "leaked_share": self.examples.leaks.share,
        }
