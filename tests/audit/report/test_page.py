import base64
import hashlib
import json

from outgate.audit.report.page import render_page
from outgate.base.text import printable
from tests.audit.report.reports import Page

HOSTILE = (
    "\"'></code></title></svg></style><script>alert(1)</script><img src=x onerror=a()>"
    "<!--&amp;{{7*7}}\u202e\u2066\u200f\x1b[2J\x00\r\n"
)
FIELDS = (
    "host path method reason detail policy name mode file actor grant parent run_id runtime user executable "
    "limit finding severity handling pruned_stream since secret"
)


def test_text_from_a_cell_stays_text(story):
    fields = dict.fromkeys(FIELDS.split(), HOSTILE)
    fields |= {name: {HOSTILE: HOSTILE, "list": [HOSTILE]} for name in ("labels", "evidence", "dropped")}
    actions = {"session": "granted", "policy": "loaded", "cell": "started", "journal": "resumed"}
    actions["secret"] = "used"
    for kind in (*actions, "finding", "approval", "api", "end"):
        story.add(1, kind, HOSTILE, fields, action=actions.get(kind, HOSTILE))
    story.add(2, "request", HOSTILE, fields, verdict="would_deny")
    story.add(2, "request", HOSTILE, fields, verdict="deny", reason="metadata_address")
    report = story.report(session=HOSTILE)
    html = render_page(report)
    page = Page(html)
    assert html.replace("\n", "").isprintable()
    assert not {tag for tag, _ in page.elements} & {"script", "img", "link", "iframe"}
    for _, attributes in page.elements:
        assert not any(name.startswith("on") or name in ("src", "style") for name in attributes)
        assert attributes.get("href", "#").startswith("#")
        assert "alert" not in json.dumps(attributes)
    assert set(page.text) - {part for part, text in page.text.items() if printable(HOSTILE) in text} == {
        "summary",
        "controls",
        "style",
    }
    assert report["denials"]["rows"][0]["host"] == HOSTILE


def test_the_policy_allows_nothing_but_the_one_style_sheet(story):
    page = Page(render_page(story.report()))
    [policy] = [attributes["content"] for _, attributes in page.elements if "http-equiv" in attributes]
    digest = base64.b64encode(hashlib.sha256(page.text["style"].strip().encode() + b"\n").digest()).decode()
    assert policy == f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    assert "url(" not in page.text["style"] and "@import" not in page.text["style"]


def test_empty_parts_say_so(story):
    text = Page(render_page(story.report(session="nobody"))).text
    assert "no event of this session" in text["summary"]
    assert "None recorded." in text["approvals"] and "None recorded." in text["findings"]
    assert "Nothing was refused" in text["denials"]
    assert "no legal opinion" in text["controls"]
