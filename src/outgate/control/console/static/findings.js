// The page that lists findings, which are signs that a session behaved suspiciously.

import { get } from "./api.js";
import { showEvent } from "./dialogs.js";
import { h, keyed } from "./dom.js";
import { date, now } from "./format.js";
import { badge, coverage, labels, state, table } from "./parts.js";

const COLUMNS = [["Severity"], ["Finding"], ["Session"], ["Time"], ["Actions", "unseen"]];

function row(event) {
  return h("tr",
    h("td", badge(event.severity)),
    h("td",
      h("strong", String(event.finding)), event.host && [" ", h("code.note", String(event.host))],
      h("div", String(event.detail)),
      event.revoked && h("div.fault", "The session was revoked for it.")),
    h("td",
      h("a.mono", { href: `#/decisions?text=${encodeURIComponent(event.session)}` }, String(event.session)),
      h("div", labels(event.labels))),
    h("td.note.whole", date(event.time)),
    h("td.number", h("button", { onclick: () => showEvent(event) }, "Evidence")));
}

function open() {
  const rows = h("tbody");

  function show(answer) {
    keyed(rows, answer.findings, (event) => event.id, row);
    const empty = state("No findings", "No session has reached for a metadata address, misused a secret, hidden data in names or strayed from its baseline.");
    return { empty: !answer.findings.length && empty, note: coverage(answer, now() - 864e5) };
  }

  return { body: h("div.stacking", table("Findings", COLUMNS, rows)), ask: () => get("recent/findings"), show };
}

export const findings = {
  name: "findings",
  title: "Findings",
  about: "Sessions that lately behaved oddly, newest first.",
  icon: "M10 3 2.5 16.5h15zM10 8.5v3.5M10 14.2h.01",
  every: 2000,
  open,
};
