// Moving around the graph: zooming, dragging, and the overview beside it.

const MIN_ZOOM = 0.1, MAX_ZOOM = 3, ZOOM_STEP = 1.25;
// A press that moves fewer pixels than this is a click.
const MIN_DRAG = 4;
const OVERVIEW_COLOURS = { kernel: "#3d9a5b", library: "#4f83c4", eager: "#d4702c", recorded: "#6b7682" };
let zoom = 1;
let isOverviewDue = false;

// Scrolls only if the node is not in full view, so that a click on it does not move the graph.
function bringIntoView(node) {
  const box = node.getBoundingClientRect(), { left, top } = viewport.getBoundingClientRect();
  const { clientWidth: width, clientHeight: height } = viewport;
  const isAtItsHeight = box.top >= top && box.bottom <= top + height;
  if (isAtItsHeight && box.left >= left && box.right <= left + width) return;
  if (!isAtItsHeight) viewport.scrollTop += box.top + box.height / 2 - top - height / 2;
  // The rest of its picture comes along, if there is room.
  const picture = node.ownerSVGElement.getBoundingClientRect(), wanted = picture.width <= width ? picture : box;
  viewport.scrollLeft = Math.max(0, viewport.scrollLeft + wanted.right - left - width + (wanted === box ? (width - box.width) / 2 : 0));
}

// What lies at this point of the screen stays there. The default is the chosen step, or the middle.
function setZoom(wanted, point = restingPoint()) {
  const sections = [...byId("graph").querySelectorAll(".pair")];
  const anchor = sections.find((section) => section.getBoundingClientRect().bottom >= point.y) ?? byId("graph");
  const before = anchor.getBoundingClientRect(), old = zoom;
  zoom = Math.min(MAX_ZOOM, Math.max(MIN_ZOOM, wanted));
  viewport.style.setProperty("--zoom", zoom);
  const after = anchor.getBoundingClientRect();
  viewport.scrollBy(
    after.left + ((point.x - before.left) * zoom) / old - point.x,
    after.top + ((point.y - before.top) * zoom) / old - point.y,
  );
  byId("zoom-reset").textContent = `${Math.round(100 * zoom)}%`;
  redrawOverview();
}

function restingPoint() {
  const whole = viewport.getBoundingClientRect();
  const chosen = viewport.querySelector(".pair > :last-child .chosen")?.getBoundingClientRect();
  const { x, y, width, height } = chosen && chosen.top > whole.top && chosen.bottom < whole.bottom ? chosen : whole;
  return { x: x + width / 2, y: y + height / 2 };
}

function fitWidth() {
  setZoom(1);
  // Frames and margins do not shrink, so it takes a few rounds.
  for (let round = 0; round < 4 && viewport.scrollWidth > viewport.clientWidth; round++)
    setZoom((0.99 * zoom * viewport.clientWidth) / viewport.scrollWidth);
}

function startDrag(press) {
  if (press.button || press.pointerType === "touch" || press.target.closest("button, select")) return;
  if (press.target === viewport && (press.offsetX > viewport.clientWidth || press.offsetY > viewport.clientHeight)) return;
  const { scrollLeft, scrollTop } = viewport;
  viewport.onpointermove = (move) => {
    const across = move.clientX - press.clientX, down = move.clientY - press.clientY;
    if (!move.buttons) viewport.onpointermove = null;
    else if (Math.hypot(across, down) >= MIN_DRAG) viewport.setPointerCapture(move.pointerId);
    if (viewport.hasPointerCapture(move.pointerId)) viewport.scrollTo(scrollLeft - across, scrollTop - down);
  };
  viewport.onpointerup = () => (viewport.onpointermove = null);
}

function redrawOverview() {
  if (!isOverviewDue) requestAnimationFrame(drawOverview);
  isOverviewDue = true;
}

// Squeezes every node into the canvas, also those of the sections that have not been filled.
function drawOverview() {
  isOverviewDue = false;
  const canvas = byId("overview").firstChild, pen = canvas.getContext("2d");
  Object.assign(canvas, { width: canvas.clientWidth * devicePixelRatio, height: canvas.clientHeight * devicePixelRatio });
  const across = canvas.width / viewport.scrollWidth, down = canvas.height / viewport.scrollHeight;
  const origin = viewport.getBoundingClientRect(), marked = [];
  for (const section of byId("graph").querySelectorAll(".pair")) {
    section.querySelectorAll("svg").forEach((picture, side) => {
      const [position, boxes] = section.outline.pictures[side];
      const { centres, box_width, box_height } = view.scaffolds[position];
      const { left, top, width: isShown } = picture.getBoundingClientRect();
      boxes.forEach(([step, style], at) => {
        if (style === "earlier" || !isShown) return;
        const x = left - origin.left + viewport.scrollLeft + zoom * (centres[at][0] - box_width / 2);
        const y = top - origin.top + viewport.scrollTop + zoom * (centres[at][1] - box_height / 2);
        const box = [x * across, y * down, Math.max(1, zoom * box_width * across), Math.max(1, zoom * box_height * down)];
        pen.fillStyle = OVERVIEW_COLOURS[style];
        pen.fillRect(...box);
        if (step === state.step || matches.has(step)) marked.push([step === state.step, box]);
      });
    });
  }
  for (const [isChosen, [x, y, width, height]] of marked.sort((a, b) => a[0] - b[0])) {
    pen.fillStyle = isChosen ? "#1c2530" : "#e0b400";
    pen.fillRect(x - 1, y - 1, width + 2, height + 2);
  }
  placeWindow();
}

function placeWindow() {
  const { scrollLeft, scrollTop, scrollWidth, scrollHeight, clientWidth, clientHeight } = viewport;
  Object.assign(byId("window").style, {
    left: inPercent(scrollLeft / scrollWidth), width: inPercent(clientWidth / scrollWidth),
    top: inPercent(scrollTop / scrollHeight), height: inPercent(clientHeight / scrollHeight),
  });
}

function moveByOverview(event) {
  if (event.buttons !== 1 || !byId("overview").hasPointerCapture(event.pointerId)) return;
  const { left, top, width, height } = byId("overview").getBoundingClientRect();
  viewport.scrollTo(
    ((event.clientX - left) / width) * viewport.scrollWidth - viewport.clientWidth / 2,
    ((event.clientY - top) / height) * viewport.scrollHeight - viewport.clientHeight / 2,
  );
}

function startCamera() {
  byId("zoom-in").onclick = () => setZoom(zoom * ZOOM_STEP);
  byId("zoom-out").onclick = () => setZoom(zoom / ZOOM_STEP);
  byId("zoom-reset").onclick = () => setZoom(1);
  byId("zoom-fit").onclick = fitWidth;
  byId("show-ops").onchange = ({ target }) => {
    viewport.classList.toggle("without-ops", !target.checked);
    show(state, true);
  };
  Object.assign(viewport, { onpointerdown: startDrag, onscroll: placeWindow });
  // A pinch on a touchpad comes as this too.
  viewport.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    setZoom(zoom * ZOOM_STEP ** Math.max(-1, Math.min(1, -event.deltaY / 40)), { x: event.clientX, y: event.clientY });
  }, { passive: false });
  byId("overview").onpointermove = moveByOverview;
  byId("overview").onpointerdown = (event) => {
    byId("overview").setPointerCapture(event.pointerId);
    moveByOverview(event);
  };
  new ResizeObserver(redrawOverview).observe(viewport);
}
