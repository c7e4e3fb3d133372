"use strict";
// The viewer's script. `data` is the document of document.py, plus `outline` and `drawn_as` from
// page.py. Its text is never parsed as markup. Only the pictures are, and drawing.py escapes those.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { steps, calls, lines } = data;
const MAX_COSTS_SHOWN = 20;
const KINDS = { kernel: "generated kernel", library: "library call", eager: "ran in PyTorch" };

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.flat().filter((child) => child !== null));
  return element;
}

function scaled(number, units) {
  const power = Math.max(0, units.findLastIndex((_, at) => Math.abs(number) >= 1000 ** at));
  return `${Number((number / 1000 ** power).toPrecision(3))} ${units[power]}`;
}
const inBytes = (count) => scaled(count, ["B", "kB", "MB", "GB"]);
const inSeconds = (seconds) => scaled(seconds * 1e6, ["\u00b5s", "ms", "s"]);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The graph. A section is drawn when it comes near the screen, so a large dump opens at once.

const sectionOf = new Map();
const undrawn = new Map();
let chosen = null;
let matches = [];

const watcher = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { root: document.querySelector("main"), rootMargin: "800px" },
);

function outline(part) {
  if (part.times) {
    const frame = make("details", "repeat", make("summary", "", `${part.times} times`), part.body.map(outline));
    return Object.assign(frame, { open: true });
  }
  const section = make("div", "pair");
  section.style.minHeight = `${Math.max(...part.pictures.map(([, height]) => height))}px`;
  part.steps.forEach((step) => sectionOf.set(step, section));
  undrawn.set(section, part.pictures);
  watcher.observe(section);
  return section;
}

function draw(section) {
  if (!undrawn.has(section)) return;
  const svg = ([width, height, markup]) =>
    `<div><svg viewBox="0 0 ${width} ${height}" style="width: clamp(${0.65 * width}px, 100%, ${width}px)">${markup}</svg></div>`;
  section.innerHTML = undrawn.get(section).map(svg).join("");
  section.style.minHeight = "";
  undrawn.delete(section);
  highlight(section);
}

function highlight(within) {
  const matched = new Set(matches);
  for (const node of within.querySelectorAll(".node:not(.earlier)")) {
    const step = Number(node.dataset.step);
    node.classList.toggle("chosen", step === data.drawn_as[chosen]);
    node.classList.toggle("match", matched.has(step));
  }
}

function reveal(step) {
  const drawn = data.drawn_as[step];
  const section = sectionOf.get(drawn);
  for (let at = section; at; at = at.parentElement) if (at.open === false) at.open = true;
  draw(section);
  choose(step);
  const node = section.lastChild.querySelector(`.node:not(.earlier)[data-step="${drawn}"]`);
  node.scrollIntoView({ block: "center", inline: "nearest" });
}

// The side panel: the details of the chosen step, and the ranked costs.

function link(step, words = steps[step].name) {
  return Object.assign(make("button", "", words), { onclick: () => reveal(step) });
}

function source(line) {
  const { file, number, function: name, text } = lines[line];
  const place = make("div", "quiet", `${file.split(/[\\/]/).pop()}:${number} in ${name}`);
  place.title = file;
  return make("div", "", place, text ? make("pre", "", text) : null);
}

function copies(step) {
  const alike = [...steps.keys()].filter((other) => data.drawn_as[other] === data.drawn_as[step]);
  if (alike.length === 1) return null;
  const list = make("select", "", alike.map((other, at) => new Option(`${at + 1} of ${alike.length}`, other)));
  return Object.assign(list, { value: step, onchange: () => choose(Number(list.value)) });
}

function choose(at) {
  const step = steps[(chosen = at)];
  const kernel = step.kind === "kernel";
  const facts = {
    copy: copies(at),
    boundary: step.reason,
    reads: step.inputs.length ? step.inputs.map((input) => link(input)) : null,
    moves: kernel ? inBytes(step.moved_bytes) : null,
    [step.saved_bytes < 0 ? "adds" : "saves"]: kernel ? inBytes(Math.abs(step.saved_bytes)) : null,
    time: "seconds" in step
      ? `${inSeconds(step.seconds)}, ${(step.seconds / step.floor_seconds).toFixed(2)} times the floor`
      : null,
  };
  const rows = Object.entries(facts).filter(([, value]) => value !== null);
  const own = [...new Set(step.calls.map((call) => calls[call].line))].filter((line) => line !== null);
  const part = (title, ...content) => make("div", "", make("h3", "", title), ...content);
  byId("details").replaceChildren(make("div", "",
    make("h2", "", step.name),
    make("span", `kind ${step.kind}`, KINDS[step.kind]),
    make("dl", "", rows.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)])),
    own.length ? part("Source", own.map(source)) : null,
    kernel ? part("Ops", make("pre", "", step.ops.join("\n"))) : null,
    kernel && step.line !== null ? part("Needed by", source(step.line)) : null,
    kernel ? part("Generated code", make("pre", "", data.kernels[step.kernel].source)) : null,
  ));
  byId("details").parentElement.scrollTop = 0;
  highlight(document);
}

function cost({ line, op, reason, advice, count, steps: found, moved_bytes }) {
  const size = `${counted(count, "time")}, beside kernels that move ${inBytes(moved_bytes)}`;
  return make("li", "",
    link(found[0], op), reason, make("div", "quiet", size),
    line === null ? null : source(line),
    make("p", "", advice));
}

// Search. Enter goes to the next match, and Shift+Enter to the previous one.

let haystacks;

function haystack(step) {
  const used = [step.line, ...step.calls.map((call) => calls[call].line)].filter((line) => line !== null);
  const places = used.map((line) => `${lines[line].file}:${lines[line].number} ${lines[line].function} ${lines[line].text}`);
  return [step.name, step.reason, ...step.ops, ...new Set(places)].join("\n").toLowerCase();
}

function search() {
  const words = byId("search").value.trim().toLowerCase();
  haystacks ??= steps.map(haystack);
  const found = data.drawn_as.filter((drawn, at) => words && drawn !== null && haystacks[at].includes(words));
  matches = [...new Set(found)].sort((a, b) => a - b);
  byId("found").value = words ? `${matches.length} found` : "";
  highlight(document);
  if (matches.length) reveal(matches[0]);
}

function next(event) {
  if (event.key !== "Enter" || !matches.length) return;
  reveal(matches.at((matches.indexOf(data.drawn_as[chosen]) + (event.shiftKey ? -1 : 1)) % matches.length));
}

const { kernels, fused_ops, library_ops, eager_ops, discarded_ops } = data.stats;
byId("stats").textContent = [
  `${counted(fused_ops, "op")} in ${counted(kernels, "kernel")}`,
  counted(library_ops, "library call"),
  `${counted(eager_ops, "other op")} in PyTorch`,
  discarded_ops && `${counted(discarded_ops, "op")} never needed`,
  data.forgotten_events && `the first ${counted(data.forgotten_events, "event")} no longer kept`,
].filter(Boolean).join(" \u00b7 ");
byId("graph").append(...data.outline.map(outline));
byId("graph").onclick = ({ target }) => {
  const node = target.closest(".node");
  if (node) (node.matches(".earlier") ? reveal : choose)(Number(node.dataset.step));
};
byId("details").append(make("p", "quiet", data.outline.length ? "Click a node for its details." : "Nothing ran."));
byId("costs").append(make("div", "",
  make("h2", "", "What costs the most fusion"),
  data.costs.length ? make("ol", "", data.costs.slice(0, MAX_COSTS_SHOWN).map(cost)) : "Nothing cuts a chain but library calls.",
  lines.length ? null : make("p", "quiet", "Use fuse(lines=True) to see your source lines."),
));
Object.assign(byId("search"), { oninput: search, onkeydown: next });
