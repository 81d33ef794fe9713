import { listenForActions } from "./actions.js";
import { listenForAlias } from "./alias.js";
import { drawCharts } from "./charts.js";
import { setUpFitForm } from "./fit_form.js";
import { followProject, stayLive } from "./live.js";
import { setUpReplay } from "./replay.js";
import { bringSections, listenForSections } from "./sections.js";
import { listenForTicks, showTicks } from "./ticks.js";
import { setUpUpload } from "./upload.js";

followProject();
listenForActions();
listenForAlias();
listenForSections();
listenForTicks();
setUpFitForm();
setUpUpload();
const updateReplay = setUpReplay();

function pageChanged() {
  showTicks();
  bringSections();
  updateReplay();
  return drawCharts();
}

pageChanged();
stayLive(pageChanged);
