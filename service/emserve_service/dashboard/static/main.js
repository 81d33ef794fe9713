import { listenForActions } from "./actions.js";
import { drawCharts } from "./charts.js";
import { setUpFitForm } from "./fit_form.js";
import { followProject, stayLive } from "./live.js";
import { setUpReplay } from "./replay.js";
import { listenForTicks, showTicks } from "./ticks.js";
import { setUpUpload } from "./upload.js";

followProject();
listenForActions();
listenForTicks();
setUpFitForm();
setUpUpload();
const updateReplay = setUpReplay();

function pageChanged() {
  showTicks();
  updateReplay();
  return drawCharts();
}

pageChanged();
stayLive(pageChanged);
