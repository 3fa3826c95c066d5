// Runs the programs that report/live.py printed. It knows no rule and no loss of its own.

// A series of positive terms, so nothing cancels.
function erf(x) {
  if (!(Math.abs(x) < 6)) return Math.sign(x);
  let sum = 0;
  for (let n = 0, term = x; sum + term !== sum; term *= (2 * x * x) / (2 * ++n + 1)) sum += term;
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum;
}

class Trainer {
  constructor(live) {
    const bytes = Uint8Array.from(atob(live.draws), (letter) => letter.charCodeAt(0)).buffer;
    this.live = live;
    this.size = live.start.length;
    this.rows = live.rows.map((row) => Float64Array.from(row));
    // Each epoch's order of the rows or, for a formula, each step's noise.
    this.draws = live.allRows ? new Uint16Array(bytes) : new Float64Array(bytes);
    [this.addSlopes, this.addLoss] = [live.slopes, live.loss].map((body) => Function("p", "x", "out", body));
    this.rules = new Map(live.entrants.map((entrant) => [
      entrant, [entrant.update, entrant.position].map((body) => Function("c", "param", "grad", "state", "out", body)),
    ]));
  }

  loss(point) {
    const sum = new Float64Array(1);
    for (const row of this.rows) this.addLoss(point, row, sum);
    return sum[0] / this.rows.length;
  }

  confine(point) {
    const box = this.live.box;
    for (let i = 0; box && i < this.size; i++) point[i] = Math.min(Math.max(point[i], box[0][i]), box[1][i]);
    return point;
  }

  stepsPerEpoch(entrant) {
    return entrant.batch ? Math.ceil(this.rows.length / entrant.batch) : 1;
  }

  gradient(entrant, t, param, noise, grad) {
    const { rows, size, draws } = this, { box } = this.live, batches = this.stepsPerEpoch(entrant);
    const first = batches > 1 ? ((t - 1) % batches) * entrant.batch : 0;
    const end = batches > 1 ? Math.min(first + entrant.batch, rows.length) : rows.length;
    const epoch = Math.floor((t - 1) / batches) * rows.length;
    for (let i = 0; i < size; i++) grad[i] = 0;
    for (let at = first; at < end; at++) this.addSlopes(param, rows[batches > 1 ? draws[epoch + at] : at], grad);
    for (let i = 0; i < size; i++) {
      grad[i] /= end - first;
      if (box && Math.abs(grad[i]) === Infinity && param[i] === box[+(grad[i] < 0)][i]) grad[i] = 0;
      if (noise && entrant.noisy) grad[i] += noise * draws[(t - 1) * size + i];
    }
  }

  // The positions after each step, and the numbers of the last. `values` has the rate and settings.
  run(entrant, values, { start, length, noise }, until = Infinity) {
    const { size } = this, [update, report] = this.rules.get(entrant), budget = length * this.stepsPerEpoch(entrant);
    const c = Float64Array.from(Object.values({ ...entrant.scalars, ...values, budget }));
    const state = Object.values(entrant.state).map((first) => new Float64Array(size).fill(first));
    const [param, from, grad, position] = [0, 1, 2, 3].map(() => this.confine(Float64Array.from(start)));
    const steps = Math.min(budget, until), path = new Float64Array((steps + 1) * size);
    path.set(param);
    let taken = 0;
    while (taken < steps) {
      for (let i = 0; i < size; i++) from[i] = param[i];
      this.gradient(entrant, (c[0] = taken + 1), param, noise, grad);
      if (!Number.isFinite(grad[size - 1])) break;
      update(c, param, grad, state, param);
      report(c, param, grad, state, position);
      this.confine(param);
      this.confine(position);
      taken += 1;
      for (let i = 0; i < size; i++) path[taken * size + i] = position[i];
    }
    const names = Object.keys(entrant.scalars);
    const remembered = [
      ...Object.keys(entrant.state).map((name, at) => [name, state[at]]),
      ...entrant.carry.map((name) => [name.slice("state.".length), new Float64Array(size).fill(c[names.indexOf(name)])]),
    ];
    const at = (step) => path.subarray(step * size, (step + 1) * size);
    return { taken, budget, at, last: { from, grad, remembered, to: param } };
  }
}
