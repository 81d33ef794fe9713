import { listenForActions } from "./actions.js";
import { drawCharts } from "./charts.js";
import { stayLive } from "./live.js";
import { setUpReplay } from "./replay.js";
import { setUpUpload } from "./upload.js";

listenForActions();
setUpUpload();
const updateReplay = setUpReplay();

function pageChanged() {
  updateReplay();
  return drawCharts();
}

pageChanged();
stayLive(pageChanged);
