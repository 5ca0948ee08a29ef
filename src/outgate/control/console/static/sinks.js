// The page that shows the state of delivery to each sink.

import { get } from "./api.js";
import { fill, h } from "./dom.js";
import { ago, counted, number, span } from "./format.js";
import { badge, state, table } from "./parts.js";

const COLUMNS = [["Sink"], ["State"], ["Behind", "number"], ["Delivered", "number"], ["Dead letters", "number"], ["Last success", "number"]];

function row(sink) {
  const cell = (name, ...content) => h("td.number", { "data-name": name }, content);
  return h("tr",
    h("td",
      h("strong", sink.name), h("span.note", ` ${sink.type}`),
      sink.last_error && (sink.state === "failing" ? h("div.fault", sink.last_error) : h("div.note", `Earlier: ${sink.last_error}`)),
      sink.state === "stopped" && h("div.note", "No running gateway delivers to it. Its events are kept."),
      sink.last_damage && h("div.fault", sink.last_damage)),
    h("td", badge(sink.state)),
    cell("Behind", counted(sink.lag_events, "event"), sink.lag_events > 0 && h("span.note", `, ${span(sink.lag_seconds)}`)),
    cell("Delivered", number(sink.delivered)),
    cell("Dead letters", h("span", { class: sink.dead_letters > 0 && "fault" }, number(sink.dead_letters))),
    cell("Last success", sink.last_success ? ago(sink.last_success) : "never"));
}

function open() {
  const rows = h("tbody");

  function show(answer) {
    fill(rows, answer.sinks.map(row));
    const empty = state("No sinks", "Events stay in the journal. To send them on, add ", h("code", "sinks"), " to the config file.");
    return { empty: !answer.sinks.length && empty };
  }

  return { body: h("div.stacking", table("Sinks", COLUMNS, rows)), ask: () => get("sinks"), show };
}

export const sinks = {
  name: "sinks",
  title: "Sinks",
  about: "Whether events reach the systems that they are sent to.",
  icon: "M10 3v9M6.5 8.5 10 12l3.5-3.5M3 12v5h14v-5",
  every: 2000,
  open,
};
