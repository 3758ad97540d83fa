"""Bundles the scripts and the style sheet into one self-contained HTML document."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

_STATIC_DIRECTORY = Path(__file__).resolve().with_name("static")
_IMPORT_PATTERN = re.compile(r'^import \{[^}]*\} from "(.+)";\n', re.MULTILINE)
_EXPORT_PATTERN = re.compile(
    r"^export (?=(?:const|function|async function|class) (\w+))", re.MULTILINE
)


@dataclass(frozen=True)
class HtmlDocument:
    """A rendered HTML document."""

    html: str
    policy: str
    """The Content-Security-Policy, which `html` also carries in a meta element."""


def render_node_pages(*, ldap_sign_in: bool) -> HtmlDocument:
    """Render the pages that a node serves. They hold no data, and call the node's REST API.

    Args:
        ldap_sign_in: Whether to offer sign-in with an LDAP user name and password.
    """
    return _render_document({"hasLdap": ldap_sign_in}, connect_source="'self'")


def render_report(content: Mapping[str, object]) -> HtmlDocument:
    """Render a read-only copy of the pages that makes no network request.

    Args:
        content: The report's data. `content["responses"]` holds the REST responses by path.
    """
    return _render_document({"report": content}, connect_source="'none'")


def _render_document(settings: Mapping[str, object], connect_source: str) -> HtmlDocument:
    script = _bundle_scripts()
    style = (_STATIC_DIRECTORY / "pages.css").read_text("utf-8")
    policy = (
        f"default-src 'none'; script-src {_format_csp_hash(script)}; "
        f"style-src {_format_csp_hash(style)}; "
        f"connect-src {connect_source}; img-src data:; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    # Escaping "<" prevents any string from closing the <script> element that holds the JSON.
    settings_json = json.dumps(settings, separators=(",", ":"), allow_nan=False)
    settings_json = settings_json.replace("<", "\\u003c")
    template = (_STATIC_DIRECTORY / "template.html").read_text("utf-8")
    return HtmlDocument(
        template.format(policy=policy, style=style, settings=settings_json, script=script), policy
    )


@cache
def _bundle_scripts() -> str:
    """Concatenate the ES modules in dependency order, each in its own function scope.

    A report is a single file, so it cannot import modules. Exported names must be unique.
    """
    sources = {path: path.read_text("utf-8") for path in sorted(_STATIC_DIRECTORY.rglob("*.js"))}
    imports = {
        path: [(path.parent / target).resolve() for target in _IMPORT_PATTERN.findall(source)]
        for path, source in sources.items()
    }
    scopes = []
    for path in TopologicalSorter(imports).static_order():
        exports = "{ " + ", ".join(_EXPORT_PATTERN.findall(sources[path])) + " }"
        body = _EXPORT_PATTERN.sub("", _IMPORT_PATTERN.sub("", sources[path]))
        scopes.append(f"const {exports} = (() => {{\n{body}return {exports};\n}})();\n")
    return "".join(scopes)


def _format_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
