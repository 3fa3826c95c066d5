// The page's controls. A chart is redrawn only while it is on the screen.
const FRAME_MS = 70;
const state = { mode: 0, frame: DATA.times.length - 1, hidden: new Set(), followed: null, playing: 0 };
const [play, slider, clock] = ["play", "time", "clock"].map((id) => document.getElementById(id));

const panels = Object.entries({ ...DATA.modes[0], ...DATA.groups }).flatMap(([name, charts]) =>
  charts.map((_, at) => ({
    name, at, stale: true, visible: false, alone: charts.length === 1,
    element: document.getElementById(name).appendChild(document.createElement("div")),
  })),
);

function opacityOf(label) {
  if (state.hidden.has(label)) return 0;
  return !label || state.followed === null || state.followed === label ? 1 : 0.1;
}

const plays = (panel) => panel.name in DATA.modes[0];

function draw(panel) {
  const chart = (plays(panel) ? DATA.modes[state.mode] : DATA.groups)[panel.name][panel.at];
  panel.stale = false;
  return drawChart(panel.element, chart, {
    time: plays(panel) ? DATA.times[state.frame] : Infinity,
    opacityOf: ["alone", "four", "step", "more"].includes(panel.name) ? () => 1 : opacityOf,
    small: !plays(panel),
    titled: !panel.alone || !(plays(panel) || panel.name === "rates"),
  });
}

function refresh(touches = () => true) {
  const time = DATA.times[state.frame];
  slider.value = state.frame;
  clock.value = `${DATA.unit} ${time.toLocaleString("en", { maximumFractionDigits: time < 10 ? 2 : 0 })}`;
  play.textContent = state.playing ? "Pause" : "Play";
  for (const panel of panels.filter(touches)) panel.stale = true;
  return Promise.all(panels.filter((panel) => panel.stale && panel.visible).map(draw));
}

let playbacks = 0;

play.onclick = async () => {
  const own = (state.playing = state.playing ? 0 : ++playbacks);
  if (own && state.frame === DATA.times.length - 1) state.frame = 0;
  while (own && state.playing === own && state.frame < DATA.times.length - 1) {
    await Promise.all([refresh(plays), new Promise((done) => setTimeout(done, FRAME_MS))]);
    if (state.playing === own) state.frame += 1;
  }
  if (state.playing === own) state.playing = 0;
  refresh(plays);
};

slider.max = DATA.times.length - 1;
slider.oninput = () => {
  Object.assign(state, { frame: Number(slider.value), playing: 0 });
  refresh(plays);
};

for (const choice of document.querySelectorAll("input[name=mode]")) {
  choice.onchange = () => {
    state.mode = Number(choice.value);
    refresh(plays);
  };
}

for (const button of document.querySelectorAll("#entrants button")) {
  const label = button.dataset.label;
  const follow = (followed) => () => {
    state.followed = state.hidden.has(label) ? null : followed;
    refresh();
  };
  button.onmouseenter = follow(label);
  button.onmouseleave = follow(null);
  button.onclick = () => {
    if (!state.hidden.delete(label)) state.hidden.add(label);
    button.setAttribute("aria-pressed", !state.hidden.has(label));
    follow(null)();
  };
}

const watcher = new IntersectionObserver((entries) => {
  for (const entry of entries) {
    panels.find((panel) => panel.element === entry.target).visible = entry.isIntersecting;
  }
  refresh(() => false);
});

// Every chart is drawn once, so that the page prints whole.
(async () => {
  refresh();
  for (const panel of panels) {
    await draw(panel);
    watcher.observe(panel.element);
    await new Promise((done) => setTimeout(done));
  }
  document.body.dataset.ready = "true";
})();
