// Sign-in view: prompts for the token if none is stored or the server rejects it.

import { storeToken } from "../api.js";
import { createIcon, createNotice } from "../components/status.js";
import { createElement, setChildren } from "../dom.js";

export function renderSignInView(root, onSignIn, isTokenRejected = false) {
  const tokenInput = createElement("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    "aria-label": "Token",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    storeToken(tokenInput.value.split("#token=").at(-1));
    onSignIn();
  };
  setChildren(
    root,
    createElement(
      "div.state",
      {},
      createIcon("key"),
      createElement("h2", {}, "This viewer needs its token"),
      createElement(
        "p",
        {},
        "Open the link that ",
        createElement("code", {}, "ctloc serve"),
        " printed, or paste its token here.",
      ),
      createElement(
        "form.actions",
        { onsubmit },
        tokenInput,
        createElement("button.primary", {}, "Continue"),
      ),
      isTokenRejected && createNotice("error", "The server refused that token. Each start makes a new one."),
    ),
  );
  tokenInput.focus();
}
