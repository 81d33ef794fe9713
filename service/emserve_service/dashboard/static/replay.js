// The figure of the model, with the slider that replays its snapshots.

import { drawCharts } from "./charts.js";
import { fetchPage, patch } from "./patch.js";

const REPLAY_MS = 5000; // for a whole run
const LONGEST_FRAME_MS = 350;
const RETRY_MS = 1500;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Gives the function to call whenever the page has changed.
export function setUpReplay() {
  const form = document.getElementById("replay");
  if (!form) return () => {};
  const { stop: slider, play, shown } = form.elements;
  const figure = document.getElementById("figure");
  const address = new URL(form.getAttribute("action"), location.href);
  const query = address.searchParams; // gains the viewer's choices
  let stops = [];
  let showing = null;
  let loading = null;
  let isPlaying = false;

  const isAtEnd = () => slider.valueAsNumber >= stops.length - 1;

  function wanted() {
    query.set("iteration", stops[slider.valueAsNumber] ?? 0);
    return `${address}#${form.dataset.version}`;
  }

  // One request at a time: however fast the slider moves, the next one is for where it then stands.
  async function catchUp() {
    for (let url = wanted(); form.isConnected && url !== showing; url = wanted()) {
      const page = await fetchPage(url).catch(() => null);
      if (!page) {
        await pause(RETRY_MS);
        continue;
      }
      const fresh = page.getElementById("figure");
      if (fresh) patch(figure, fresh);
      else figure.textContent = "The model could not be drawn.";
      showing = url;
      shown.value = `Iteration ${Number(figure.dataset.iteration ?? 0).toLocaleString("en")}`;
      slider.ariaValueText = shown.value;
      await drawCharts();
    }
  }

  const show = () => (loading ??= catchUp().finally(() => (loading = null)));

  async function replay() {
    isPlaying = true;
    play.textContent = "Pause";
    if (isAtEnd()) slider.value = 0;
    const frame = Math.min(REPLAY_MS / stops.length, LONGEST_FRAME_MS);
    for (await show(); isPlaying && !isAtEnd(); ) {
      await pause(frame);
      if (isPlaying) slider.stepUp();
      await show();
    }
    isPlaying = false;
    play.textContent = "Replay";
  }

  play.addEventListener("click", () => (play.textContent === "Pause" ? (isPlaying = false) : replay()));
  form.addEventListener("input", (event) => {
    if (event.target === slider) isPlaying = false;
    else query.set(event.target.name, event.target.value);
    show();
  });

  return () => {
    const held = isAtEnd() ? Infinity : stops[slider.valueAsNumber];
    stops = JSON.parse(form.dataset.stops);
    slider.max = Math.max(stops.length - 1, 0);
    slider.value = Math.max(stops.findLastIndex((iteration) => iteration <= held), 0);
    document.getElementById("player")?.toggleAttribute("hidden", stops.length < 2);
    show();
  };
}
