// Switches the language. Each figure keeps its state, and moves to the text that is shown.

const lesson = JSON.parse(document.getElementById("data").textContent);
const figures = Object.fromEntries(Object.entries(lesson.figures).map(([name, scenes]) => [name, new Figure(scenes)]));
const switches = document.querySelectorAll("header button");
let language;

// Only the figures near the screen are drawn, so the page opens at once.
const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    const figure = figures[target.closest("section").dataset.chapter];
    if (figure.host !== target) continue;
    figure.isInSight = isIntersecting;
    figure.draw();
  }
}, { rootMargin: "300px" });

function speak(code) {
  const words = lesson.words[code];
  language = code;
  document.title = words.title;
  document.documentElement.lang = words.tag;
  for (const article of document.querySelectorAll("article")) article.hidden = article.id !== code;
  for (const button of switches) button.ariaPressed = String(button.dataset.language === code);
  for (const [name, figure] of Object.entries(figures)) {
    figure.host?.replaceChildren();
    figure.show(document.querySelector(`#${code}-${name} figure`), words);
  }
}

// Keeps the reader's place. The address remembers it too, for a reload.
function switchTo(code) {
  const sections = [...document.querySelectorAll(`#${language} section`)];
  const reading = sections.findLast((section) => section.getBoundingClientRect().top < innerHeight / 2);
  const before = reading?.getBoundingClientRect(), twin = reading ? `${code}-${reading.dataset.chapter}` : code;
  speak(code);
  history.replaceState(null, "", `#${twin}`);
  if (!reading) return;
  const after = document.getElementById(twin).getBoundingClientRect();
  scrollBy(0, after.top - (before.top < 0 ? (before.top * after.height) / before.height : before.top));
}

// An address such as #zh-momentum names a language and a chapter.
function followAddress() {
  const place = location.hash.slice(1), [code] = place.split("-");
  const wanted = Object.hasOwn(lesson.words, code) ? code : language ?? document.documentElement.dataset.language;
  if (wanted !== language) speak(wanted);
  document.getElementById(place)?.scrollIntoView();
}

for (const button of switches) button.onclick = () => switchTo(button.dataset.language);
addEventListener("hashchange", followAddress);
addEventListener("resize", () => Object.values(figures).forEach((figure) => figure.draw()));
addEventListener("beforeprint", () => Object.values(figures).forEach((figure) => figure.drawPanels()));
followAddress();
for (const host of document.querySelectorAll("figure")) watcher.observe(host);
document.body.dataset.ready = "";
