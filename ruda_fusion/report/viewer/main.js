// The state, which lives in the address: so Back works, and every selection has a link.

// What last changed the state. A run of like gestures, such as typing, is one entry in the history.
let lastGesture = null;

function go(changes, gesture = null) {
  const before = addressOf(state);
  show({ ...state, ...changes }, "step" in changes);
  if (addressOf(state) === before) return;
  if (gesture && gesture === lastGesture) location.replace(location.href.split("#")[0] + addressOf(state));
  else location.hash = addressOf(state);
  lastGesture = gesture;
}

function show(wanted, revealsStep) {
  const focused = document.activeElement, wasInPanel = byId("details").contains(focused);
  const { step, q } = state;
  Object.assign(state, wanted);
  if (state.q !== q) matches = new Set(find(state.q));
  if (revealsStep && state.step !== null) bringIntoView(nodeOf(state.step));
  if (state.step !== step || !byId("details").firstChild) drawPanel();
  highlight(viewport);
  redrawOverview();
  drawTables();
  drawSearch();
  if (focused.isConnected) return;
  const twin = focused.id ? byId(focused.id) : null;
  (twin ?? (wasInPanel ? byId("details").firstChild : viewport)).focus({ preventScroll: true });
}

// An address may have been edited, or belong to another dump.
function stateInAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const step = Number.parseInt(fields.get("step")), tab = fields.get("tab");
  return { step: ranSteps.includes(step) ? step : null, tab: Object.hasOwn(TABS, tab) ? tab : null, q: fields.get("q") ?? "" };
}

function followAddress() {
  const wanted = stateInAddress();
  if (addressOf(wanted) === addressOf(state)) return;
  lastGesture = null;
  show(wanted, wanted.step !== state.step);
}

// A link keeps the rest of the state. In a notebook, following it would also leave the viewer.
function followLink(event) {
  const changes = event.target.closest("a")?.changes;
  if (!changes || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(changes);
}

function moveBy(count) {
  const position = state.step === null ? 0 : ranSteps.indexOf(state.step) + count;
  go({ step: ranSteps[position] ?? state.step }, "arrows");
}

const KEYS = {
  "/": () => byId("search").focus(),
  "+": () => setZoom(zoom * ZOOM_STEP),
  "=": () => setZoom(zoom * ZOOM_STEP),
  "-": () => setZoom(zoom / ZOOM_STEP),
  0: () => setZoom(1),
  Escape: () => go({ step: null }),
};
const KEYS_IN_GRAPH = { ArrowDown: () => moveBy(1), ArrowUp: () => moveBy(-1) };

function pressKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("#search, select")) return;
  const action = KEYS[event.key] ?? (event.target === viewport ? KEYS_IN_GRAPH[event.key] : null);
  if (!action) return;
  event.preventDefault();
  action();
}

function drawHeader() {
  const { kernels, fused_ops, library_ops, eager_ops, discarded_ops } = data.stats;
  byId("stats").textContent = [
    `${counted(fused_ops, "op")} in ${counted(kernels, "kernel")}`,
    counted(library_ops, "library call"),
    `${counted(eager_ops, "other op")} in PyTorch`,
    discarded_ops && `${counted(discarded_ops, "op")} never needed`,
  ].filter(Boolean).join(" \u00b7 ");
  const recorded = steps.filter((step) => step.recorded).length;
  const untimed = profile ? ranSteps.filter((at) => !("seconds" in steps[at])).length : 0;
  const notices = [
    recorded && `${counted(recorded, "call")} ran in PyTorch to be recorded for replay, which is slow and fuses nothing. To see only the steady state, warm up with three calls under the same options.`,
    ranSteps.length && !hasLines && `Use fuse(lines=True) to see source lines and modules${profile ? "" : ", random draws, and the sizes of every step"}.`,
    untimed && `No time is known for ${counted(untimed, "step")}, which ran outside the profile${isGpu ? " or within a CUDA graph. With fuse(replay=False) each library call has its own time" : ""}.`,
    data.forgotten_events && `The graph and its tables begin after the first ${counted(data.forgotten_events, "event")}, since only the latest are kept.`,
  ];
  byId("notices").append(...notices.filter(Boolean).map((words) => make("p", "", words)));
}

drawHeader();
startGraph();
startCamera();
startTables();
startSearch();
show(stateInAddress(), true);
addEventListener("hashchange", followAddress);
addEventListener("click", followLink);
addEventListener("keydown", pressKey);
