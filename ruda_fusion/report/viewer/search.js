// Search. It finds the steps of every copy. Enter goes to the next, and Shift+Enter to the previous.

let haystacks;

function haystack(step) {
  const own = step.calls.map((call) => calls[call]);
  return [
    step.name, step.reason, ...step.ops,
    ...distinct([step.line, ...own.map((call) => call.line)]).map((at) => `${lines[at].file}:${lines[at].number} ${lines[at].function} ${lines[at].text}`),
    ...distinct(own.map((call) => call.module)).map((at) => `${modules[at].path} ${modules[at].classes.join(" ")}`),
  ].join("\n");
}

// A number at the end must be whole, so that `layers.1` does not find `layers.12`.
function find(text) {
  const words = text.trim();
  if (!words) return [];
  const pattern = new RegExp(words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + (/\d$/.test(words) ? "(?!\\d)" : ""), "i");
  haystacks ??= steps.map(haystack);
  return ranSteps.filter((at) => pattern.test(haystacks[at]));
}

function drawSearch() {
  const position = [...matches].indexOf(state.step) + 1;
  if (byId("search").value !== state.q) byId("search").value = state.q;
  byId("found").value = state.q.trim() ? `${position ? `${position} of ` : ""}${matches.size} found` : "";
}

function startSearch() {
  byId("search").oninput = ({ target: { value: q } }) => go({ q, step: find(q)[0] ?? state.step }, "typing");
  byId("search").onkeydown = ({ key, shiftKey }) => {
    if (key !== "Enter" || !matches.size) return;
    const found = [...matches], from = state.step ?? -1;
    go({ step: shiftKey ? found.findLast((at) => at < from) ?? found.at(-1) : found.find((at) => at > from) ?? found[0] }, "match");
  };
}
