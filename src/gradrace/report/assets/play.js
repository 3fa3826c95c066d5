// What `gradrace play` adds: questions to Python.
// The problem that is drawn, and the start from which it was last raced.
let problem = {}, racedFrom;
let asked = 0;

// The status stays in view wherever the page is scrolled, until it is replaced or tapped away.
function showStatus(text, isError = false) {
  Object.assign(byId("status"), { textContent: text, className: isError ? "error" : "" });
}
byId("status").onclick = () => getSelection().isCollapsed && showStatus("");

// An address holds a table's name and checksum. The table itself is kept for the life of the tab.
const checksum = (table) => [...table].reduce((sum, letter) => (Math.imul(sum, 31) + letter.charCodeAt(0)) | 0, 0);

function keepTable({ table, file }) {
  try {
    sessionStorage.setItem("table", JSON.stringify({ table, file }));
  } catch {
    // Without storage, a reload asks for the file again.
  }
}

function keptTable() {
  try {
    return JSON.parse(sessionStorage.getItem("table"));
  } catch {
    return null;
  }
}

// The answer, or null if there was none, or if a later question has replaced this one.
async function ask(question) {
  const own = ++asked, headers = { "Content-Type": "application/json" };
  showStatus(say("working"));
  // The query holds the token, without which the server answers nothing.
  const answer = await fetch(`ask${location.search}`, { method: "POST", headers, body: JSON.stringify(question) })
    .then((response) => response.json())
    .catch(() => ({ error: say("no_server") }));
  if (own !== asked) return null;
  showStatus(answer.error ?? "", Boolean(answer.error));
  return answer.error ? null : answer;
}

const paragraphs = (lines) => lines.map((line) => make("p", {}, line));

function tell({ story, words }) {
  document.title = document.querySelector("h1").textContent = story.title;
  byId("conclusion").replaceChildren(...paragraphs(story.conclusion));
  byId("background").replaceChildren(...story.background.flatMap((line) => [line, make("br")]));
  const titled = (title) => (title ? [make("tr", {}, make("th", { className: "group", colSpan: story.heading.length }, title))] : []);
  const rows = story.sections.flatMap(([title, section]) => [...titled(title), ...section.map((row) => tableRow(row))]);
  document.querySelector("#ranking table").replaceChildren(make("thead", {}, tableRow(story.heading, "th")), ...rows);
  document.querySelector("#ranking dl").replaceChildren(...Object.entries(words).flatMap(([word, meaning]) => [make("dt", {}, word), make("dd", {}, meaning)]));
}

// `raced` is what the race was asked beyond the problem. The address holds both, but for a table.
// Returns whether it is now shown.
async function show(wanted, raced = {}) {
  const answer = await ask({ ...wanted, ...raced, want: "race" });
  if (!answer) return false;
  [problem, racedFrom] = [wanted, raced.start ?? wanted.start];
  DATA.heightMaps = answer.heightMaps;
  const { table, ...typed } = wanted;
  if (table) keepTable(wanted);
  playground = new Playground(answer.live, { problem: JSON.stringify({ ...typed, ...raced, ...(table && { sum: checksum(table) }) }) });
  playground.restore(new URLSearchParams());
  tell(answer);
  return true;
}

// An optimizer with the page's settings, as `--optimizer` takes it.
function specOf(entrant, withRate) {
  const [name, ...keys] = entrant.spec.split(":"), { lr, ...settings } = playground.values(entrant);
  const changed = Object.entries(settings).filter(([key, value]) => value !== entrant.scalars[key]);
  const given = { ...Object.fromEntries(keys.map((key) => key.split("="))), ...(withRate && { lr }) };
  for (const [key, value] of changed) given[key.slice("rule.".length)] = value;
  return [name, ...Object.entries(given).map((pair) => pair.join("="))].join(":");
}

// The page's choices as a race's options. A linear model's race has its own start.
function raceOptions() {
  const { live, now } = playground, movable = !live.allRows || problem.formula;
  const optimizer = live.entrants.map((entrant) => specOf(entrant, false));
  return { optimizer, length: now.length, ...(now.noise && { noise: now.noise }), ...(movable && { start: playground.inUserUnits(now.start) }) };
}

// The runs that are drawn. A table's units of training come from its race, so that start is kept.
function shownRuns() {
  const { live, now } = playground;
  const optimizer = live.entrants.filter(({ label }) => !state.hidden.has(label)).map((entrant) => specOf(entrant, true));
  const start = live.allRows ? { start: racedFrom, moved: now.start } : { start: now.start };
  return { ...problem, optimizer, length: now.length, ...(now.noise && { noise: now.noise }), ...start };
}

let opened = DATA.first.table ? DATA.first : null;

function fromForm() {
  const model = byId("model").value.trim();
  byId("of-table").hidden = !opened;
  byId("text").placeholder = opened ? say("table_in_use", opened) : "x^2 + 10y^2";
  const start = byId("from").value.trim() || undefined;
  return opened ? { ...opened, [/[=＝]/.test(model) ? "formula" : "target"]: model, start } : { text: byId("text").value, start };
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (byId("text").value.trim()) opened = null;
  show(fromForm());
};

byId("file").onchange = ({ target }) => {
  const [file] = target.files;
  // A browser reports no change when the file that it holds is chosen again.
  target.value = "";
  if (!file) return;
  if (file.size > DATA.mostBytes) return showStatus(DATA.tooLarge, true);
  const reader = new FileReader();
  reader.onerror = () => showStatus(say("unreadable", { file: file.name }), true);
  reader.onload = () => {
    if (file.name !== opened?.file) byId("model").value = "";
    opened = { table: reader.result.slice(reader.result.indexOf(",") + 1), file: file.name };
    byId("text").value = byId("from").value = "";
    show(fromForm());
  };
  reader.readAsDataURL(file);
};

byId("race").onclick = async () => {
  const { chosen, hidden } = playground.choices();
  if (await show(problem, raceOptions())) playground.adopt({ chosen, hidden });
};

byId("check").onclick = async () => {
  // A verdict is about the end of a run.
  playground.change({ step: Infinity });
  const runs = shownRuns(), answer = await ask({ ...runs, want: "verdicts" });
  if (!answer) return;
  if (JSON.stringify(runs) !== JSON.stringify(shownRuns())) return showStatus(say("runs_changed"));
  byId("verdicts").replaceChildren(...paragraphs(answer.verdicts));
};

byId("save").onclick = async () => {
  const options = raceOptions(), choices = playground.choices();
  // The saved page is a new race, whose map may lie in another plane, and which already has any start that it was given.
  if (playground.live.plane?.caveat) delete choices.bounds;
  if (options.start) delete choices.start;
  const answer = await ask({ ...problem, ...options, want: "page" });
  if (!answer) return;
  const page = answer.page.replace("<body>", `<body data-choices="${encodeURIComponent(JSON.stringify(choices))}">`);
  const href = URL.createObjectURL(new Blob([page], { type: "text/html" }));
  make("a", { href, download: "gradrace.html" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
};

// The problem that the address names, or null if the address is damaged.
function storedProblem(given) {
  try {
    return JSON.parse(given.get("problem")) ?? {};
  } catch {
    return null;
  }
}

async function showFirst(reason) {
  opened = DATA.first.table ? DATA.first : null;
  byId("text").value = DATA.first.text ?? "";
  byId("model").value = byId("from").value = "";
  if ((await show(fromForm())) && reason) showStatus(reason, true);
}

async function fromAddress() {
  const given = new URLSearchParams(location.hash.slice(1)), stored = storedProblem(given);
  if (!stored) return showFirst(say("damaged_address"));
  const { text, target, formula, file, sum, ...raced } = stored;
  opened = [keptTable(), DATA.first].find((one) => one?.table && one.file === file && checksum(one.table) === sum) ?? null;
  if (!text && !opened) return showFirst(file && say("table_missing", { file }));
  byId("text").value = text ?? "";
  byId("model").value = formula ?? target ?? "";
  byId("from").value = typeof raced.start === "string" ? raced.start : "";
  if (await show(fromForm(), raced)) playground.restore(given);
}

addEventListener("hashchange", fromAddress);
fromAddress();
