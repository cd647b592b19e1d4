"""Build the site: each study's page with its figures and tables, the notebooks, and the index."""

import base64
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any

import jinja2
import mistune
import nbformat
from bs4 import BeautifulSoup, Tag

from nawah_lib.pipeline.executed import executed_path
from nawah_lib.pipeline.figures import drawn_from, redraw
from nawah_lib.pipeline.project import STAGES
from nawah_lib.pipeline.report import cells, findings, page, sharing
from nawah_lib.runs.display import is_progress
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import publishing
from publish.studies import Study

HERE = Path(__file__).parent
PUBLISHED = Path("outputs/published")
# Published beside the tables that figures are drawn from. Any other may quote the corpus.
_TABLES = ("gains", "summary", "runs", "drops", "segmenter", "table_b", "classes", "confusions")


@dataclass(frozen=True)
class Answer:
    """A question of the index, its answer, and the address of the numbers behind it."""

    question: str
    answer: str
    address: str


def build_site(studies: Sequence[Study], out: Path) -> None:
    """Publish the site of these finished studies as the folder `out`, whole."""
    # A checkout has the site, but not the record of its files.
    with publishing(out, "site", ours=out == PUBLISHED, durable=False) as folder:
        site, answers = _Site(folder, studies), {}
        for study in studies:
            answers[study.name] = site.add_page(study) if study.page else site.add_notebooks(study)
        shutil.copyfile(HERE / "SHA256SUMS", folder / "SHA256SUMS.txt")
        index, commits = site.templates.get_template("index.md"), {one.commit for one in studies}
        values = {"studies": studies, "answers": answers, "commits": sorted(map(str, commits))}
        (folder / "README.md").write_text(index.render(values, on_github=True), "utf-8")
        body = _parsed(str(mistune.html(index.render(values, on_github=False))))
        site.write("index.html", "Nawah's published results", body, None)


class _Site:
    """A site as it is being written into `folder`."""

    def __init__(self, folder: Path, studies: Sequence[Study]) -> None:
        self.folder = folder
        self.menu = {"index.html": "All results"}
        self.menu |= {_address(one): one.title for one in studies if one.page}
        self.figures: dict[str, Path] = {}  # An image's address, as a page has it -> its PNG here
        self.tables: dict[Path, list[Path]] = {}  # That PNG -> the tables that it is drawn from
        loader = jinja2.FileSystemLoader([HERE, findings.TEMPLATES])
        self.templates = page.environment().overlay(
            loader=loader, autoescape=jinja2.select_autoescape()
        )
        self.templates.filters["markdown"] = lambda text: re.sub(r"([\\*_<\[])", r"\\\1", text)

    def add_page(self, study: Study) -> list[Answer]:
        """Copy a study's page, the newest if there are several, and return its answers."""
        if not (found := sorted(Path().glob(study.page), key=lambda one: one.stat().st_mtime)):
            raise InputError(f"{study.page}: no such page. Run: python -m publish {study.name}")
        body, address = _parsed(found[-1].read_text("utf-8")), _address(study)
        self._add_results(found[-1].parent, Path(study.name))
        # The site has its own heading, and leaves out a picture whose numbers it does not have.
        unknown = [one for one in body("img") if one["src"] not in self.figures]
        for tag in [*body("h1"), *(one.find_parent("figure") or one for one in unknown)]:
            tag.decompose()
        for section in body.select("section:has(> h2):has(> h3):has(table):not([id])"):
            section.name, section("h2")[0].name = "details", "summary"  # One test's errors
        if study.question:
            for tag in body.select(".question"):
                tag.decompose()
            answers = [Answer(study.question, _text(body, ".answer"), address)]
        else:
            answers = [
                Answer(_text(one, ".question"), _text(one, ".answer"), f"{address}#{one['id']}")
                for one in body.select(".finding")
            ]
        self.write(address, study.title, body, study)
        return answers

    def add_notebooks(self, study: Study) -> list[Answer]:
        """Copy a run's executed notebooks, give each a page, and return their questions."""
        run_dir, answers = Path(study.notebooks), []
        self._add_results(run_dir, Path(study.name))
        for stage in STAGES:
            notebook = nbformat.read(path := executed_path(run_dir / stage), as_version=4)
            if sharing.may_quote(notebook):
                raise InputError(
                    f"{path}: its stage is stale or read your own text, which it may quote. "
                    f"Move {run_dir} away, and run: python -m publish {study.name}"
                )
            nbformat.write(_tidied(notebook), self.folder / study.name / path.name)
            shown = cells.cells_html(sharing.own_cells(notebook, True, True), alone=True)
            self.write(address := f"{study.name}/{stage}.html", stage, _parsed(shown), study)
            answers.append(Answer(findings.STORIES[stage]["question"], stage, address))
        return answers

    def _add_results(self, source: Path, target: Path) -> None:
        """Copy the figures of a folder and of its stages, each with an SVG and its tables."""
        for folder in (source, *(source / stage for stage in STAGES)):
            here, files = target / folder.relative_to(source), [*_named_tables(folder)]
            for png in sorted(folder.glob("*.png")):
                if figure := redraw(png):
                    save_figure(figure, self.folder / here / f"{png.stem}.svg")
                    files += [png, *(tables := drawn_from(png)[1])]
                    inline = f"data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}"
                    self.figures[inline] = self.figures[f"{here / png.name}"] = here / png.name
                    self.tables[here / png.name] = [here / one.name for one in tables]
            for file in files:
                (self.folder / here).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, self.folder / here / file.name)

    def write(self, address: str, title: str, body: Tag, study: Study | None) -> None:
        """Write a page under the site's menu, with each figure linked to its files."""
        root = "../" * address.count("/")
        for image in body("img"):
            if png := self.figures.get(str(image["src"]).strip()):
                figure = _parsed(cells.figure_html(str(image["alt"]), f"{root}{png}"))
                links = [f'<a href="{root}{one}">{one.name}</a>' for one in self._sources(png)]
                figure("figcaption")[0].append(_parsed(f" <span>{' · '.join(links)}</span>"))
                (image.find_parent("figure") or image).replace_with(figure)
        for table in body.select(":not(.scroll) > table") + body("table", recursive=False):
            table.wrap(Tag(name="div", attrs={"class": "scroll", "tabindex": "0"}))
        own = self.folder / (study.name if study and study.page else address.removesuffix(".html"))
        tables = [one.relative_to(self.folder) for one in sorted(own.rglob("*.csv"))]
        values = {"title": title, "study": study, "menu": self.menu, "address": address}
        html = self.templates.get_template("site.html").render(
            values, root=root, tables=tables, body=body.decode_contents()
        )
        (self.folder / address).parent.mkdir(exist_ok=True)
        (self.folder / address).write_text(html, "utf-8")

    def _sources(self, png: Path) -> list[Path]:
        return [*self.tables[png], png.with_suffix(".svg")]


def _address(study: Study) -> str:
    return f"{study.name}/{Path(study.page).name}"


def _named_tables(folder: Path) -> Iterator[Path]:
    return (path for name in _TABLES if (path := folder / f"{name}.csv").is_file())


def _parsed(html: str) -> Tag:
    soup = BeautifulSoup(html, "html.parser")
    return soup.main or soup.body or soup


def _text(tag: Tag, selector: str) -> str:
    return " ".join(tag.select(selector)[0].get_text().split())


def _tidied(notebook: Any) -> Any:
    """Drop what only records the execution: papermill's cell and notes, progress and paths."""
    notebook.metadata = {name: notebook.metadata[name] for name in ("kernelspec", "language_info")}
    notebook.cells = [c for c in notebook.cells if "injected-parameters" not in c.metadata.tags]
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags}
        joined: list[Any] = []
        for output in cell.get("outputs", ()):
            if joined and "text" in output and output.name == joined[-1].get("name"):
                joined[-1].text += output.text
            else:
                joined.append(output)
        for output in (one for one in joined if "text" in one):
            lines = filterfalse(is_progress, output.text.splitlines())
            output.text = "".join(f"{public(line)}\n" for line in lines)
        if joined:
            cell.outputs = [one for one in joined if one.get("text", True)]
    return notebook
