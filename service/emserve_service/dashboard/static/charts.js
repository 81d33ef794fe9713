// Draws the figures that the server has put in the page. Their text is already escaped for plotly.

const CONFIG = { displayModeBar: false, showSendToCloud: false, showTips: false, doubleClick: false };
const COLOUR = /^var\((--[\w-]+)\)(?:\/([\d.]+))?$/; // such as var(--c0), or with an opacity var(--c0)/0.2

const darkness = matchMedia("(prefers-color-scheme: dark)");
const hasMouse = matchMedia("(pointer: fine)").matches;
const drawn = new Map(); // element → the source and the view that it was last drawn with
let plotly;

function loadPlotly() {
  return new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: document.body.dataset.plotly });
    script.onload = resolve;
    script.onerror = () => {
      plotly = undefined; // so that the next change tries again
      reject(new Error("plotly did not load"));
    };
    document.head.append(script);
  });
}

function themed(json) {
  const style = getComputedStyle(document.documentElement);
  return JSON.parse(json, (name, value) => {
    // A column may well be named "var(--ink)".
    const [, variable, opacity] = (name.endsWith("color") && COLOUR.exec(value)) || [];
    if (name === "colorscale") return value.map(([at, colour]) => [at, style.getPropertyValue(COLOUR.exec(colour)[1])]);
    if (!variable) return value;
    const hex = style.getPropertyValue(variable).trim();
    const channels = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
    return `rgba(${channels}, ${opacity ?? 1})`;
  });
}

function layoutOf(own, element) {
  const { axis, ...shared } = themed(JSON.stringify({
    font: { family: getComputedStyle(element).fontFamily, size: 11.5, color: "var(--muted)" },
    margin: { l: 64, r: 10, t: 6, b: 38 },
    paper_bgcolor: "var(--surface)",
    plot_bgcolor: "var(--surface)",
    hoverlabel: { bgcolor: "var(--surface)", bordercolor: "var(--faint)", font: { color: "var(--ink)" } },
    hovermode: "closest",
    showlegend: false,
    dragmode: hasMouse && "zoom", // on a phone, a drag must scroll the page
    axis: {
      automargin: true,
      gridcolor: "var(--grid)",
      zeroline: false,
      zerolinecolor: "var(--faint)",
      exponentformat: "SI",
      ticklabelstandoff: 4,
    },
  }));
  const merged = (given) => ({ ...axis, ...given, title: { standoff: 8, font: { size: 12 }, ...given.title } });
  return {
    ...shared,
    width: element.clientWidth,
    height: element.clientHeight,
    xaxis: merged(own.xaxis),
    yaxis: merged(own.yaxis),
    uirevision: true, // a zoom outlasts Plotly.react
  };
}

export async function drawCharts() {
  if (!document.querySelector(".chart")) return;
  await (plotly ??= loadPlotly());
  for (const element of drawn.keys()) {
    if (element.isConnected) continue;
    drawn.delete(element);
    resizing.unobserve(element);
    Plotly.purge(element);
  }
  for (const element of document.querySelectorAll(".chart")) {
    const source = [darkness.matches, element.clientWidth, element.clientHeight, element.dataset.plot].join();
    const last = drawn.get(element);
    if (last?.source === source) continue;
    if (!last) resizing.observe(element);
    const { data, layout } = themed(element.dataset.plot);
    // A zoom is kept while the chart shows the same things, and dropped once it shows others.
    const view = [element.ariaLabel, layout.xaxis.type, element.closest("[data-view]")?.dataset.view].join();
    drawn.set(element, { source, view });
    if (last?.view === view) {
      await Plotly.react(element, data, layoutOf(layout, element), CONFIG);
    } else {
      await Plotly.newPlot(element, data, layoutOf(layout, element), CONFIG);
      element.on("plotly_doubleclick", () => zoomOut(element));
    }
    element.dataset.drawn = "";
  }
}

// Plotly's own reset returns to the ranges of the first drawing, which the data may have left since.
function zoomOut(element) {
  drawn.set(element, {});
  requestAnimationFrame(drawCharts);
}

const resizing = new ResizeObserver(() => requestAnimationFrame(drawCharts));
darkness.addEventListener("change", drawCharts);
