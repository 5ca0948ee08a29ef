// The frame around the views: navigation, who is signed in, the gateway's state, and which view is shown.

import { get } from "./api.js";
import { approvals } from "./approvals.js";
import { decisions } from "./decisions.js";
import { denials } from "./denials.js";
import { fill, h, svg } from "./dom.js";
import { findings } from "./findings.js";
import { setGatewayTime } from "./format.js";
import { showKeys } from "./keys.js";
import { poll } from "./polling.js";
import { sessions } from "./sessions.js";
import { sinks } from "./sinks.js";
import { stage } from "./stage.js";
import { switchTheme } from "./theme.js";
import { traffic } from "./traffic.js";

const VIEWS = [decisions, sessions, approvals, denials, traffic, findings, sinks];

export function openShell(leave) {
  const main = h("main", { tabindex: -1 });
  const [banner, health, who, waiting] = [h("div", { role: "alert" }), h("div.health"), h("div.who"), h("span.count")];
  const links = VIEWS.map((view, index) => h("a", { href: `#/${view.name}`, "aria-keyshortcuts": index + 1 },
    svg("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d: view.icon })),
    view.title,
    view === approvals && waiting));
  const element = h("div.shell",
    h("button.skip", { onclick: () => main.focus() }, "Skip to the view"),
    h("aside",
      h("div.brand", h("img", { src: "console/icon.svg", alt: "" }), "Outgate"),
      h("nav", { "aria-label": "Views" }, links),
      h("footer", health, who, h("div.row",
        h("button.quiet", { onclick: switchTheme }, "Theme"),
        h("button.quiet.wide-only", { onclick: showKeys }, "Keys"),
        h("button.quiet", { onclick: leave }, "Sign out")))),
    h("div.content", banner, main));
  let shown = null, view = decisions, known;
  const gateway = { status: null, known: new Promise((resolve) => (known = resolve)) };

  function stand(tone, word, ...notice) {
    health.dataset.tone = tone;
    fill(health, word);
    fill(banner, notice.length > 0 && h("p.banner", { "data-tone": tone }, notice));
    document.title = `${waiting.textContent && `(${waiting.textContent}) `}${view.title} · Outgate`;
  }

  const watching = poll({
    every: 2000,
    whenHidden: true, // the tab's title counts what waits
    ask: () => Promise.all([get("status"), get("approvals").catch(() => ({ approvals: [] }))]),
    show([status, pending]) {
      known((gateway.status = status));
      setGatewayTime(status.now);
      fill(who, h("strong", status.actor), status.role !== status.actor && ` · ${status.role}`);
      fill(waiting, pending.approvals.length || "");
      if (status.faults.length) stand("bad", "Not ready", h("strong", "Traffic is refused. "), status.faults.join(" "));
      else if (status.dry_run) stand("warn", "Dry-run", h("strong", "Dry-run. "), "What no allow rule covers is let through.");
      else stand("good", "Connected");
    },
    fail(error) {
      known();
      stand("bad", "Disconnected", h("strong", `${error.message} `), "What is shown may be out of date. Trying again.");
    },
  });

  function route() {
    const [path, search] = location.hash.split("?");
    const first = shown === null;
    view = VIEWS.find((one) => path === `#/${one.name}`) ?? decisions;
    links.forEach((link, index) => (link.ariaCurrent = VIEWS[index] === view ? "page" : null));
    document.title = `${view.title} · Outgate`;
    shown?.stop();
    shown = stage(main, view, Object.fromEntries(new URLSearchParams(search)), gateway);
    if (!first) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  function close() {
    watching.stop();
    shown?.stop();
    document.querySelector("dialog")?.close();
  }

  return { element, route, close };
}
