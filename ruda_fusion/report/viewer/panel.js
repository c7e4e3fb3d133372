// The side panel: the details of the chosen step, or else a summary of the dump.

const ranSteps = [...steps.keys()].filter((at) => steps[at].calls.length);
const costOf = new Map(data.costs.flatMap((cost) => cost.steps.map((step) => [step, cost])));

const titled = (title, ...content) => make("div", "", make("h3", "", title), ...content);
const heading = (words) => Object.assign(make("h2", "", words), { tabIndex: -1 });

function source(line, isGradient = false) {
  const { file, function: name, text, package: installed } = lines[line];
  const words = `${isGradient ? "the gradient of " : ""}${placeOf(line)} in ${name}${installed ? ` (${installed})` : ""}`;
  const place = Object.assign(make("div", "quiet", words), { title: file });
  return make("div", "source", place, text ? make("pre", "", text) : null);
}

// Each line that the step's ops come from. The one with most of them is first.
function sources(step) {
  const own = step.calls.map((call) => calls[call]);
  return distinct([step.main_line, ...own.map((call) => call.line)])
    .map((line) => source(line, own.some((call) => call.line === line && call.gradient)));
}

function timeOf({ seconds, floor_seconds: floor, timed_runs: runs }) {
  const mean = runs > 1 ? ` on average over ${runs} runs` : "";
  return `${inSeconds(seconds)}${mean}${floor ? `, ${asFactor(seconds / floor)} the floor` : ""}`;
}

function facts(step) {
  const paths = distinct([step.module, ...step.calls.map((call) => calls[call].module)]);
  const rows = Object.entries({
    module: paths.length ? paths.map((at) => make("div", "", shortPath(modules[at].path), make("span", "quiet", ` (${modules[at].classes.at(-1)})`))) : null,
    [step.kind === "kernel" ? "boundary" : "reason"]: step.kind === "library" ? null : step.reason,
    replay: data.plans[step.plan] && `${data.plans[step.plan].name}, ${counted(data.plans[step.plan].runs, "time")}`,
    result: step.result,
    reads: step.inputs.length ? step.inputs.map((input) => link({ step: input }, steps[input].name)) : null,
    moves: "moved_bytes" in step ? inBytes(step.moved_bytes) : null,
    [step.saved_bytes < 0 ? "adds" : "saves"]: "saved_bytes" in step ? inBytes(Math.abs(step.saved_bytes)) : null,
    time: "seconds" in step ? timeOf(step) : null,
    then: isGpu && step.idle_seconds ? `the GPU is idle for ${inSeconds(step.idle_seconds)}` : null,
  }).filter(([, value]) => isGiven(value));
  return make("dl", "", rows.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]));
}

function stepDetails(at) {
  const step = steps[at], own = sources(step), advice = costOf.get(at)?.advice;
  const position = ranSteps.indexOf(at);
  const control = (name, target, words) => isGiven(target) ? Object.assign(link({ step: target }, words), { id: name }) : null;
  return [
    heading(step.name),
    make("p", "", swatch(styleOf(step)), view.legend[styleOf(step)]),
    make("p", "",
      link({ step: null }, "Summary"),
      control("previous", ranSteps[position - 1], "Previous"),
      control("next", ranSteps[position + 1], "Next"),
      control("permalink", at, `Link to step ${at}`)),
    advice ? make("p", "advice", advice) : null,
    facts(step),
    own.length ? titled("Source", own) : null,
    step.ops.length ? titled("Ops", make("pre", "ops", step.ops.map((op) => make("div", "", op)))) : null,
    step.kind === "kernel" && step.line !== null ? titled("Needed by", source(step.line)) : null,
    step.kind === "kernel" ? titled("Generated code", make("pre", "", data.kernels[step.kernel].source)) : null,
  ];
}

function costliestLine({ line, steps: [step], seconds, moved_bytes }) {
  const cost = profile
    ? `It takes ${inSeconds(seconds)}, which is ${inPercent(seconds / profile.seconds)} of the time. `
    : `Its steps move ${inBytes(moved_bytes)}. `;
  const element = titled("The line that costs most", source(line), make("p", "", cost, link({ step }, "Show it")));
  return Object.assign(element, { id: "costliest" });
}

function change({ what, line, count, advice, step }) {
  return make("li", "",
    link(step === null ? { tab: "replays" } : { step }, what), `, ${counted(count, "time")}`,
    line === null ? null : source(line),
    make("div", "", advice));
}

function summary() {
  if (!ranSteps.length) return [heading("Summary"), make("p", "", "Nothing ran.")];
  const idle = profile && `${inSeconds(profile.idle_seconds)} (${inPercent(profile.idle_seconds / profile.seconds)})`;
  const time = profile && `From the first step to the last took ${inSeconds(profile.seconds)}. ${
    isGpu ? `The GPU was idle for ${idle}.` : `The time between steps, in Python and in ruda-fusion, was ${idle}.`}${
    hasLines ? " Noting lines adds to that, except in replays." : ""}`;
  return [
    heading("Summary"),
    make("p", profile ? "" : "quiet", time ?? "For times, pass a torch.profiler.profile to dump()."),
    view.by_line.length ? costliestLine(view.by_line[0]) : null,
    titled("The changes that would gain most",
      data.changes.length ? make("ol", "", data.changes.map(change)) : "There is no change to suggest."),
    make("p", "quiet", "Click a node or a row for its details. Drag to move, and zoom with Ctrl and the wheel."),
  ];
}

function drawPanel() {
  byId("details").replaceChildren(...(state.step === null ? summary() : stepDetails(state.step)).filter(isGiven));
  byId("details").scrollTop = 0;
}
