// The tables under the graph. A column has a `title`, the `value` that it sorts by, and perhaps a
// function to `show` that value. A row that has `steps` leads to the first of them.

const column = (title, value, show, style = "") => ({ title, value, show, style });
const numbers = (title, value, show = (count) => count.toLocaleString("en")) => column(title, value, show, "number");

function table(rows, columns, sortedBy) {
  const elements = rows.map((row) => {
    const cells = columns.map(({ value, show, style }) => {
      const cell = make("td", style, isGiven(value(row)) ? (show?.(value(row), row) ?? value(row)) : null);
      return style === "short" ? Object.assign(cell, { title: cell.textContent }) : cell;
    });
    return Object.assign(make("tr", "", cells), { row });
  });
  const body = make("tbody", "", elements);
  const headers = columns.map(({ title, value, style }) => {
    const header = make("th", style, make("button", "", title));
    header.ariaSort = title === sortedBy ? "descending" : null;
    header.onclick = () => {
      const isDescending = header.ariaSort ? header.ariaSort === "ascending" : style === "number";
      headers.forEach((other) => (other.ariaSort = null));
      header.ariaSort = isDescending ? "descending" : "ascending";
      const order = (a, b) => {
        if (!isGiven(a) || !isGiven(b)) return isGiven(b) - isGiven(a);
        return (isDescending ? -1 : 1) * (style === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
      };
      elements.toSorted((a, b) => order(value(a.row), value(b.row))).forEach((element) => body.append(element));
    };
    return header;
  });
  // A click that ends a selection of text is left alone, so that a line can be copied.
  body.onclick = ({ target }) => {
    if (!target.closest("a") && getSelection().isCollapsed) target.closest("tr").querySelector("a")?.click();
  };
  return make("table", "", make("thead", "", make("tr", "", headers)), body);
}

const toStep = (words, row) => (row.steps ? link({ step: row.steps[0] }, words) : words);
const lineOf = (row) => (isGiven(row.line) ? `${placeOf(row.line)}${row.gradient ? ", gradient" : ""}` : null);
const quoted = (place, { line }) => [make("div", "quiet", place), make("code", "", lines[line].text)];
const ifLines = (...columns) => (hasLines ? columns : []);

function amounts(rows) {
  const total = profile?.seconds ?? rows.reduce((sum, row) => sum + row.moved_bytes, 0);
  const bar = (share) => Object.assign(make("span", "share", inPercent(share)), { style: `--share: ${inPercent(share)}` });
  const moves = numbers("moves", (row) => row.moved_bytes || null, inBytes);
  const count = numbers("count", (row) => row.count);
  if (!profile) return [count, moves, numbers("share", (row) => row.moved_bytes / total || null, bar)];
  return [
    count,
    numbers("time", (row) => row.seconds || null, inSeconds),
    numbers("share", (row) => row.seconds / total || null, bar),
    numbers("vs floor", (row) => (row.floor_seconds ? row.seconds / row.floor_seconds : null), asFactor),
    isGpu ? numbers("idle after", (row) => row.idle_seconds || null, inSeconds) : moves,
  ];
}

function stepTable() {
  const others = !profile ? [] : [
    { name: isGpu ? "GPU idle" : "between steps", seconds: profile.idle_seconds },
    ...profile.other.map((own) => ({ ...own, module: "in a CUDA graph, or of no step" })),
  ];
  const rows = [...view.by_step, ...others].sort((a, b) => b.seconds - a.seconds);
  const name = (words, row) => [row.steps ? swatch(styleOf(steps[row.steps[0]])) : null, toStep(words, row)];
  return table(rows, [
    column("step", (row) => row.name, name, "short"),
    ...amounts(rows),
    ...ifLines(column("line", lineOf, null, "short")),
    ...(rows.some((row) => row.module) ? [column("module", (row) => row.module && (row.steps ? shortPath(row.module) : row.module), null, "short")] : []),
  ], profile ? "time" : "moves");
}

function lineTable() {
  if (!view.by_line.length) return make("p", "", "Use fuse(lines=True) to see your source lines.");
  return table(view.by_line, [
    column("line", lineOf, toStep, "short"),
    ...amounts(view.by_line),
    column("source", (row) => lines[row.line].text, (text) => make("code", "", text)),
  ], profile ? "time" : "moves");
}

function costTable() {
  if (!data.costs.length) return make("p", "", "Nothing cuts a chain but library calls.");
  return table(data.costs, [
    column("op", (cost) => cost.op, toStep, "short"),
    numbers("count", (cost) => cost.count),
    profile ? numbers("time around", (cost) => cost.seconds, inSeconds) : numbers("kernels beside", (cost) => cost.moved_bytes || null, inBytes),
    column("cause", (cost) => cost.reason),
    ...ifLines(column("line", lineOf, quoted)),
    column("advice", (cost) => cost.advice || null),
  ]);
}

function replayTable() {
  if (!data.callees.length) return make("p", "", "No call of a module or of a decorated function was offered for replay.");
  const firstSteps = new Map(ranSteps.toReversed().map((at) => [data.plans[steps[at].plan]?.name, at]));
  const rows = data.callees.map((own) => ({ ...own, steps: firstSteps.has(own.name) ? [firstSteps.get(own.name)] : null }));
  const miss = ({ count, reason, line, advice }) => make("div", "",
    `${count} \u00d7 ${line === null ? reason : reason.replace(`, at ${lines[line].file}:${lines[line].number}`, "")}`,
    line === null ? null : quoted(placeOf(line), { line }),
    advice ? make("div", "advice", advice) : null);
  return table(rows, [
    column("call", (own) => own.name, (name, own) => [toStep(name, own), own.line === null ? null : make("div", "quiet", `first called at ${placeOf(own.line)}`)]),
    numbers("replays", (own) => own.replays),
    ...(data.stats.cuda_graphs ? [numbers("as CUDA graphs", (own) => own.cuda_graphs)] : []),
    numbers("recordings", (own) => own.recordings),
    numbers("not replayed", (own) => own.misses.reduce((sum, { count }) => sum + count, 0)),
    column("why not", (own) => own.misses[0]?.reason, (_, own) => own.misses.map(miss)),
  ]);
}

const TABS = {
  steps: { title: profile ? "Time by step" : "Bytes by step", draw: stepTable },
  lines: { title: profile ? "Time by line" : "Bytes by line", draw: lineTable },
  costs: { title: `What to change (${data.costs.length})`, draw: costTable },
  replays: { title: `Replays (${data.stats.replays ?? 0})`, draw: replayTable },
};

// A table is made once, so that it keeps its order and its focus.
function drawTables() {
  const name = state.tab ?? "steps", content = (TABS[name].element ??= TABS[name].draw());
  for (const tab of byId("tabs").children) tab.ariaCurrent = tab.changes.tab === name;
  if (!content.isConnected) {
    byId("table").replaceChildren(content);
    byId("table").scrollTop = 0;
  }
  for (const element of content.querySelectorAll("tbody tr"))
    element.classList.toggle("chosen", Boolean(element.row.steps?.includes(state.step)));
}

function startTables() {
  byId("tabs").append(...Object.entries(TABS).map(([tab, { title }]) => link({ tab }, title)));
  byId("enlarge").onclick = () => (byId("enlarge").ariaPressed = document.body.classList.toggle("enlarged"));
}
