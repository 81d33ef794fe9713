// Buttons that call the API or copy a command, and the small conveniences of forms.

import { UNREACHABLE, detailOf, showNotice } from "./notice.js";
import { fetchPage } from "./patch.js";

const COPIED_MS = 1500;

async function callApi(button) {
  const { method, url, next, confirm: question } = button.dataset;
  if (question && !confirm(question)) return;
  const reply = await fetch(url, { method }).catch(() => null);
  if (!reply) showNotice(UNREACHABLE);
  else if (reply.status === 401) location.reload();
  else if (!reply.ok) showNotice(detailOf(reply.status, await reply.text()));
  else if (next) location.assign(next);
}

async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  if (!navigator.clipboard) return getSelection().selectAllChildren(source); // there is none without TLS
  await navigator.clipboard.writeText(source.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

// Another data set or family has other fields. Only those are replaced, so the arrow keys go on working.
async function reloadFields(choice, changed) {
  if (changed.name === "family") choice.elements.like?.remove();
  const address = () => `/fits/new?${new URLSearchParams(new FormData(choice))}`;
  const url = address();
  document.getElementById("start").disabled = true;
  const fresh = (await fetchPage(url).catch(() => null))?.getElementById("fit");
  if (url !== address()) return;
  if (!fresh) return location.assign(url);
  document.getElementById("fit").replaceWith(fresh);
  history.replaceState(null, "", url);
}

export function listenForActions() {
  document.addEventListener("click", ({ target }) => {
    for (const menu of document.querySelectorAll(".menu[open]")) {
      if (!menu.firstElementChild.contains(target)) menu.open = false;
    }
    if (target.dataset.url) callApi(target);
    if (target.dataset.copy) copy(target);
  });
  document.addEventListener("keydown", ({ key }) => {
    if (key === "Escape") document.querySelector(".menu[open]")?.removeAttribute("open");
  });
  document.addEventListener("change", ({ target }) => {
    if (target.form?.id === "choice") reloadFields(target.form, target);
    if (target.dataset.ticks) {
      for (const box of document.getElementsByName(target.dataset.ticks)) box.checked = target.checked;
    }
  });
}
