// The fits ticked for comparison. They are kept by id, for the tab and the project, so that they outlast
// paging, filtering and Back. The browser's own restoring goes by position, and is switched off.

const STORAGE_KEY = `ticks ${document.body.dataset.project}`;

const read = () => JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {}; // id → its place in the list

function write(ticks) {
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(ticks));
  showTicks();
}

export function showTicks() {
  const form = document.getElementById("comparison");
  if (!form) return;
  const ids = Object.keys(read());
  for (const box of document.querySelectorAll(".tick input")) box.checked = ids.includes(box.value);
  form.querySelector("span").textContent = ids.length ? `(${ids.length})` : "";
  form.elements.clear.hidden = !ids.length;
}

export function listenForTicks() {
  document.addEventListener("change", ({ target }) => {
    if (!target.matches(".tick input")) return;
    const { [target.value]: _, ...others } = read();
    write(target.checked ? { ...others, [target.value]: target.dataset.seq } : others);
  });
  document.addEventListener("click", ({ target }) => target.matches("#comparison [name=clear]") && write({}));
  document.addEventListener("formdata", ({ target, formData }) => {
    if (target.id !== "comparison") return;
    for (const [id] of Object.entries(read()).sort(([, a], [, b]) => b - a)) formData.append("fit", id);
  });
  addEventListener("pageshow", showTicks);
}
