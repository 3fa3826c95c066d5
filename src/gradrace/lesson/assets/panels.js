// The kinds of drawing in a figure. Each takes a canvas, the figure and the runs to show, and returns its plot.
// A run has a `path` of points, their `losses`, and the step that it has reached `now`.

const GRADIENT_COLOUR = "#117733";
// A longer path gets no dot at each step.
const MOST_DOTS = 60;
const RECENT_EPOCHS = 2;
// A logarithmic axis spans at most so many powers of ten.
const MOST_DECADES = 10;

const plus = (a, b, factor = 1) => a.map((value, i) => value + factor * b[i]);
const halfway = (a, b) => plus(a, plus(b, a, -1), 0.5);
const pale = (colour) => `${colour}40`;
const soFar = (run, points) => points.slice(0, run.now + 1);

function trail(plot, points, colour) {
  plot.line(points, colour);
  if (points.length <= MOST_DOTS) for (const point of points) plot.dot(point, colour, 2.2);
}

function head(plot, point, colour) {
  plot.dot(point, "#fff", 6);
  plot.dot(point, colour, 4.5);
}

function markLandmarks(plot, { scene, trainer }) {
  for (const { at, isMinimum } of scene.landmarks) {
    plot.label(isMinimum ? "★" : "×", at.length > 1 ? at : [at[0], trainer.loss(at)], INK, [0, 0], 17);
  }
}

// Returns a contour map with equal axes. Its contours are kept until its frame changes.
function contourPlot(canvas, figure, [x, y]) {
  const { labels } = figure.words, { table } = figure.scene;
  const isScaled = table && table.matrix[0][0] !== 1;
  const titles = !table ? ["x", "y"] : isScaled ? [labels.scaledSlope, labels.scaledIntercept] : [labels.slope, labels.intercept];
  const plot = new Plot(canvas, { x, y, titles, equal: true }), frame = String([plot.x, plot.y, plot.width]);
  if (canvas.frame !== frame) Object.assign(canvas, { frame, survey: plot.survey((point) => figure.trainer.loss(point)) });
  plot.ground(canvas.survey);
  markLandmarks(plot, figure);
  return plot;
}

// Draws one value for each step of each run, against the steps or the epochs.
function timePlot(canvas, figure, runs, valuesOf, y, log) {
  const title = figure.words.labels[figure.countsEpochs ? "epoch" : "step"];
  const plot = new Plot(canvas, { x: [0, figure.scene.length], y, titles: [title, ""], log });
  const belowFrame = y[0] - 10 * (y[1] - y[0]);
  for (const run of runs) {
    const points = valuesOf(run).map((value, step) => [step / run.stepsPerEpoch, Math.max(value, belowFrame)]);
    const drawn = (some) => some.filter(([, value]) => !Number.isNaN(value));
    plot.line(drawn(points), pale(run.colour));
    plot.line(drawn(soFar(run, points)), run.colour);
    plot.dot(points[run.now], run.colour, 3.5);
  }
  return plot;
}

const PANELS = {
  map(canvas, figure, runs) {
    const plot = contourPlot(canvas, figure, figure.scene.window);
    for (const run of runs) plot.line(run.path, pale(run.colour));
    for (const run of runs) {
      // A noisy path would bury its own end, so only its latest epochs stand out.
      const recent = run.stepsPerEpoch > 1 ? RECENT_EPOCHS * run.stepsPerEpoch : Infinity;
      trail(plot, soFar(run, run.path).slice(-recent - 1), run.colour);
    }
    for (const run of runs) head(plot, run.path[run.now], run.colour);
    plot.dot(figure.start, INK, 3.5);
    return plot;
  },

  // The latest step, with the contour that it leaves and that contour's tangent.
  normal(canvas, figure, runs) {
    const plot = contourPlot(canvas, figure, figure.scene.window);
    for (const run of runs) {
      const step = Math.max(run.now, 1), [from, to] = run.path.slice(step - 1);
      plot.line(contourPieces(canvas.survey.grid, run.losses[step - 1]), INK, { width: 1.4, apart: true });
      trail(plot, run.path.slice(0, step), run.colour);
      head(plot, from, run.colour);
      if (!to) continue;
      const move = plus(to, from, -1), pixel = (plot.x[1] - plot.x[0]) / plot.width;
      const down = move.map((part) => (pixel * part) / Math.hypot(...move)), along = [-down[1], down[0]];
      plot.line([plus(from, along, -70), plus(from, along, 70)], GREY, { dash: [5, 4], width: 1.4 });
      plot.line([plus(from, along, 10), plus(plus(from, along, 10), down, 10), plus(from, down, 10)], INK, { width: 1.2 });
      plot.arrow(from, to, GRADIENT_COLOUR);
      plot.label("−ηg", plus(halfway(from, to), along, -22), GRADIENT_COLOUR);
      plot.label(figure.words.labels.tangent, plus(plus(from, along, 60), down, -16), GREY);
    }
    return plot;
  },

  // The latest step as two arrows: the gradient's part, from where it was taken, and the rest.
  arrows(canvas, figure, runs) {
    const steps = new Map(figure.runs.map((run) => [run, figure.latestStep(run)]));
    const corners = [...steps.values()].flatMap(({ from, to, takenAt, push }) => [from, to, plus(to, push, -1), plus(takenAt, push)]);
    const plot = contourPlot(canvas, figure, [0, 1].map((i) => limitsOf(corners.map((point) => point[i]), 0.2)));
    for (const run of runs) {
      const { from, to, takenAt, push } = steps.get(run), coasted = plus(to, push, -1), { labels } = figure.words;
      plot.line(run.path.slice(0, Math.max(run.now, 1)), run.colour, { dash: [2, 3] });
      plot.arrow(from, coasted, GREY);
      plot.arrow(takenAt, plus(takenAt, push), GRADIENT_COLOUR);
      plot.arrow(coasted, to, GRADIENT_COLOUR, { dash: [4, 4] });
      plot.arrow(from, to, run.colour);
      plot.dot(takenAt, GRADIENT_COLOUR, 5);
      if (run.now > 1) plot.label(labels.inertia, halfway(from, coasted), GREY, [-26, 6]);
      plot.label("−ηg", halfway(takenAt, plus(takenAt, push)), GRADIENT_COLOUR, [20, -8]);
      plot.label(labels.lookAhead, takenAt, GRADIENT_COLOUR, takenAt[1] < halfway(from, coasted)[1] ? [-62, 10] : [0, -16]);
    }
    return plot;
  },

  curve(canvas, figure, runs) {
    const [x] = figure.scene.window, count = 120;
    const graph = Array.from({ length: count + 1 }, (_, at) => x[0] + ((x[1] - x[0]) * at) / count)
      .map((place) => [place, figure.trainer.loss([place])]);
    const plot = new Plot(canvas, { x, y: limitsOf(graph.map(([, height]) => height), 0.08), titles: ["x", "f"] });
    plot.line(graph, "#9db4c6");
    markLandmarks(plot, figure);
    for (const run of runs) {
      const points = soFar(run, run.path).map(([place], step) => [place, run.losses[step]]);
      trail(plot, points, run.colour);
      head(plot, points.at(-1), run.colour);
    }
    return plot;
  },

  data(canvas, figure, runs) {
    const { points, matrix, shift } = figure.scene.table;
    const [x, y] = [0, 1].map((i) => limitsOf([0, ...points.map((point) => point[i])], 0.06));
    const plot = new Plot(canvas, { x, y, titles: ["x", "y"] });
    const lineOf = (position) => {
      const [slope, intercept] = matrix.map((row, i) => row[0] * position[0] + row[1] * position[1] + shift[i]);
      return (place) => [place, slope * place + intercept];
    };
    for (const run of runs) {
      const line = lineOf(run.path[run.now]);
      for (const earlier of soFar(run, run.path).slice(0, 8)) plot.line(x.map(lineOf(earlier)), pale(run.colour), { width: 1 });
      plot.line(points.flatMap((point) => [point, line(point[0])]), run.colour, { width: 1, dash: [2, 2], apart: true });
      plot.line(x.map(line), run.colour, { width: 2.4 });
    }
    for (const point of points) plot.dot(point, INK, 3);
    return plot;
  },

  loss(canvas, figure, runs) {
    const { floor, length } = figure.scene, first = figure.trainer.loss(figure.start);
    const log = floor > 0, height = log ? Math.log10 : (loss) => loss;
    const y = limitsOf([first, floor ?? -Math.abs(first)].map(height), 0.15);
    const plot = timePlot(canvas, figure, runs, (run) => run.losses.map(height), y, log);
    if (floor === null) return plot;
    plot.line([0, length].map((time) => [time, height(floor)]), GREY, { dash: [5, 4], width: 1 });
    plot.label(figure.words.labels.minimum, [length, height(floor)], GREY, [-36, 9]);
    return plot;
  },

  // A run that diverges leaves the top of the frame, so that the others stay readable.
  gap(canvas, figure, runs) {
    const logGap = (loss) => Math.log10(Math.max(loss - figure.scene.floor, 0)), logGaps = (run) => run.losses.map(logGap);
    const first = Math.max(logGap(figure.trainer.loss(figure.start)), -MOST_DECADES);
    const [low, high] = limitsOf([first, first - 1, ...runs.flatMap(logGaps)], 0.04), top = Math.min(high, first + 2);
    return timePlot(canvas, figure, runs, logGaps, [Math.max(low, top - MOST_DECADES), top], true);
  },

  moves(canvas, figure, runs) {
    const largestChange = (from, to) => Math.max(...plus(to, from, -1).map(Math.abs));
    const moves = ({ path }) => path.map((point, step) => (step ? largestChange(path[step - 1], point) : NaN));
    return timePlot(canvas, figure, runs, moves, limitsOf([0, ...runs.flatMap(moves)], 0.05), false);
  },
};
