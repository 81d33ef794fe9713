// Sends a dropped or chosen file to the API. Only XMLHttpRequest tells how far an upload has come.

import { detailOf } from "./notice.js";

export function setUpUpload() {
  const form = document.getElementById("upload");
  if (!form) return;
  const [drop, working, refusal] = [".drop", ".working", "#refusal"].map((part) => form.querySelector(part));
  const [stage, progress] = working.children;
  let file;

  function send() {
    const query = new URLSearchParams({ name: file.name });
    for (const [name, value] of new FormData(form)) {
      const values = ["missing", "text"].includes(name) ? value.split(",") : [value];
      for (const each of values) if (each.trim()) query.append(name, each.trim());
    }
    const request = new XMLHttpRequest();
    request.upload.onprogress = ({ loaded, total }) => (progress.value = total ? loaded / total : 0);
    request.upload.onload = () => {
      stage.textContent = `Reading ${file.name}…`;
      progress.removeAttribute("value");
    };
    request.onloadend = () => {
      working.hidden = true;
      if (request.status === 201) return location.assign(`/datasets/${JSON.parse(request.responseText).id}`);
      if (request.status === 401) return location.reload();
      refusal.firstElementChild.textContent = detailOf(request.status, request.responseText);
      refusal.hidden = false;
      form.querySelector("details").open = true;
    };
    stage.textContent = `Uploading ${file.name}…`;
    progress.value = 0;
    [working.hidden, refusal.hidden] = [false, true];
    request.open("POST", `/v1/datasets?${query}`);
    request.send(file);
  }

  function take(chosen) {
    if (!chosen || !working.hidden) return;
    file = chosen;
    send();
  }

  form.elements.file.addEventListener("change", ({ target }) => {
    take(target.files[0]);
    target.value = ""; // so that the same file, once mended, can be chosen again
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    take(file);
  });
  // The whole page takes the drop: a near miss would make the browser leave it for the file.
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      event.preventDefault();
      drop.classList.toggle("ready", name === "dragover");
      if (name === "drop") take(event.dataTransfer.files[0]);
    });
  }
}
