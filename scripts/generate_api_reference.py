"""Write docs/api.md from the docstrings of the public API.

python scripts/generate_api_reference.py
"""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import interp_audit
from interp_audit.hooks import readouts
from interp_audit.reports.base import Report

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_INTRODUCTION = """\
# Python API

`import interp_audit as ia`. This page is generated from the docstrings by
`python scripts/generate_api_reference.py`. [Formats](formats.md) lists each result's attributes.
"""
# The public methods of each class. Other methods may change in any release.
_METHODS = {
    "HookedTransformer": """from_pretrained __call__ run_with_cache run_with_hooks hooks add_hook
        reset_hooks attached attachments hook_points trace generate logit_lens to_tokens
        to_str_tokens to_string to_single_token to_single_str_token tokens_to_residual_directions
        save""",
    "Controller": "load save attached dense",
    "Engine": "read stream unembed",
}
_SECTION_TITLE = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n", re.MULTILINE)


def format_docstring(docstring: str) -> str:
    """Convert a Google-style docstring to Markdown."""
    summary, *sections = _SECTION_TITLE.split(docstring)
    paragraphs = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Args", "Attributes"):
            entries = [
                " ".join(entry.split()) for entry in re.split(r"\n(?= {4}\S)", body.rstrip())
            ]
            paragraphs.append("\n".join("- `" + entry.replace(":", "`:", 1) for entry in entries))
        else:
            paragraphs.append(f"**{title}:** {' '.join(body.split())}")
    return "\n\n".join(paragraphs)


def format_signature(name: str, function: Any) -> str:
    """Return the call signature of `function`, without `self` and annotations."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return name + str(inspect.Signature(parameters))


def render_entry(level: int, name: str, target: Any, show_signature: bool = True) -> str:
    signature = f"`{format_signature(name, target)}`\n\n" if show_signature else ""
    docstring = format_docstring(inspect.getdoc(target) or "")
    return f"{'#' * level} `{name}`\n\n{signature}{docstring}\n"


def render_sections() -> Iterator[str]:
    public = {name: getattr(interp_audit, name) for name in interp_audit.__all__}
    yield "## Functions\n"
    for name, target in public.items():
        if not inspect.isclass(target):
            yield render_entry(3, f"ia.{name}", target)
    yield "## Classes\n"
    for name, target in public.items():
        if inspect.isclass(target):
            has_constructor = name not in ("HookedTransformer", "Controller", "InputError")
            yield render_entry(3, f"ia.{name}", target, has_constructor)
            for method in _METHODS.get(name, "").split():
                yield render_entry(4, f"{name}.{method}", getattr(target, method))
    yield "## Results\n"
    for method in ("save", "figure", "tables", "to_json"):
        yield render_entry(3, f"result.{method}", getattr(Report, method))
    yield "## Readouts\n\nIn `interp_audit.hooks.readouts`, for `Engine.read` and `unembed`.\n"
    for readout in (readouts.entropy, readouts.log_probability):
        yield render_entry(3, readout.__name__, readout)


def render_page() -> str:
    return "\n".join([_INTRODUCTION, *render_sections()])


if __name__ == "__main__":
    PAGE.write_text(render_page())
