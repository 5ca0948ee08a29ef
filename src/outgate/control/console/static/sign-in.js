// The sign-in form, for a user who came without a link.

import { signIn } from "./api.js";
import { fill, h } from "./dom.js";

export function signInForm(notice, done) {
  const fault = h("p.fault", { role: "alert" }, notice);
  // Without a name it could not end up in a URL, even if the form were sent.
  const token = h("input", { id: "token", type: "password", autocomplete: "off", required: true });

  async function submit(event) {
    event.preventDefault();
    try {
      await signIn(token.value.trim());
      done();
    } catch (error) {
      fill(fault, error.status === 401 ? "The gateway does not know that token." : error.message);
      token.select();
    }
  }

  return h("main.sign-in", h("form.card", { onsubmit: submit },
    h("div.brand", h("img", { src: "console/icon.svg", alt: "" }), "Outgate"),
    h("h1", "Sign in to the console"),
    fault,
    h("p", "Run this on the gateway's host, and open the link that it prints:"),
    h("pre", "outgate console"),
    h("label", { for: "token" }, "Or give a token"),
    h("div.row", token, h("button.solid", "Sign in")),
    h("p.note", "The built-in one is in ", h("code", "admin.token"), " in the state directory. The console does not keep it.")));
}
