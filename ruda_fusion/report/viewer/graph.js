// The graph: sections of two pictures, within frames. A frame draws one of its copies at a time,
// and a section gets its nodes only when it comes near the screen, so a large dump opens at once.

const viewport = byId("viewport");
// The steps that the search has found.
let matches = new Set();

const nearScreen = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => fillSection(entry.target)),
  { root: viewport, rootMargin: "800px" },
);

// The steps of a part of the outline, or of one copy, in the order that they ran.
function stepsOf(part) {
  return (part.steps ??= (part.copies ?? part.parts).flatMap(stepsOf));
}
const holds = (part, step) => stepsOf(part)[0] <= step && step <= stepsOf(part).at(-1);

function drawPart(part, depth) {
  part.element = Object.assign(part.copies ? drawFrame(part, depth) : drawSection(part), { outline: part });
  return part.element;
}

function drawFrame(part, depth) {
  const body = make("div", "");
  const toggle = make("button", "", part.caption);
  const layers = distinct(part.copies.map((copy) => copy.layer));
  const label = ({ layer }, at) => `copy ${at + 1}${layer && layers.length > 1 ? `, from ${layer}` : ""}`;
  const choice = make("select", "", part.copies.map((copy, at) => new Option(label(copy, at))));
  choice.ariaLabel = "The copy that is drawn";
  const bar = make("div", "frame-bar", toggle, part.copies.length > 1 ? choice : null);
  bar.style.setProperty("--depth", depth);

  let drawn = null;
  // Draws this copy, or with null closes the frame.
  part.show = (copy) => {
    if (copy === drawn) return;
    body.querySelectorAll(".pair").forEach((section) => nearScreen.unobserve(section));
    body.replaceChildren(...(part.copies[copy]?.parts ?? []).map((own) => drawPart(own, depth + 1)));
    toggle.ariaExpanded = copy !== null;
    choice.selectedIndex = copy ?? choice.selectedIndex;
    drawn = copy;
    redrawOverview();
  };
  toggle.onclick = () => part.show(drawn === null ? choice.selectedIndex : null);
  // A step that is chosen in the frame gives way to its twin in the other copy.
  choice.onchange = () => {
    const position = drawn === null ? -1 : stepsOf(part.copies[drawn]).indexOf(state.step);
    if (position < 0) part.show(choice.selectedIndex);
    else go({ step: stepsOf(part.copies[choice.selectedIndex])[position] }, "copy");
  };
  part.show(0);
  return make("div", part.style, bar, body);
}

function drawSection(part) {
  const sides = part.pictures.map(([scaffold]) => {
    const { width, height } = view.scaffolds[scaffold];
    const style = `--width: ${width}px; --height: ${height}px`;
    return make("div", "", shape("svg", { viewBox: `0 0 ${width} ${height}`, style }));
  });
  const section = make("div", "pair", sides);
  nearScreen.observe(section);
  return section;
}

function fillSection(section) {
  if (section.isFilled) return;
  section.isFilled = true;
  nearScreen.unobserve(section);
  section.querySelectorAll("svg").forEach((picture, side) => {
    const [position, boxes] = section.outline.pictures[side];
    const scaffold = view.scaffolds[position];
    picture.append(shape("path", { class: "edges", d: scaffold.path }));
    boxes.forEach((box, at) => picture.append(drawNode(box, scaffold.centres[at], scaffold)));
  });
  highlight(section);
}

function drawNode([step, style, labels], [x, y], { box_width: width, box_height: height }) {
  const top = y + 4 - (view.line_height * (labels.length - 1)) / 2;
  const { name, reason, module } = steps[step];
  return shape("g", { class: `node ${style}`, "data-step": step },
    shape("title", {}, [name, modules[module]?.path, reason].filter(isGiven).join("\n")),
    shape("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 5 }),
    ...labels.map((label, at) => shape("text", { x, y: top + view.line_height * at }, label)));
}

function highlight(within) {
  for (const node of within.querySelectorAll(".node:not(.earlier)")) {
    const step = Number(node.dataset.step);
    node.classList.toggle("chosen", step === state.step);
    node.classList.toggle("match", matches.has(step));
  }
}

// Makes each frame around the step draw the copy that has it, and returns the step's node.
function nodeOf(step, parts = view.outline) {
  const part = parts.find((own) => holds(own, step));
  if (part.copies) {
    const copy = part.copies.findIndex((own) => holds(own, step));
    part.show(copy);
    return nodeOf(step, part.copies[copy].parts);
  }
  fillSection(part.element);
  return part.element.lastChild.querySelector(`.node:not(.earlier)[data-step="${step}"]`);
}

function startGraph() {
  const legend = { ...view.legend, "frame-of-copies": "repeats", "frame-of-replay": "replay", match: "found" };
  byId("legend").append(...Object.entries(legend).map(([style, words]) => make("li", "", swatch(style), words)));
  view.outline.forEach((part) => byId("graph").append(drawPart(part, 0)));
  byId("graph").onclick = ({ target }) => {
    const node = target.closest(".node");
    if (node) go({ step: Number(node.dataset.step) });
  };
}
